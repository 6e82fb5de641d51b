"""Unlearn the triggers that a search finds.

It uses no labels. The model learns to answer a stamped image as it used to answer the clean one, so
a few validation images cannot pull it away from what the sites taught.
"""

import numpy as np
import torch
from torch import nn

from fededauth_coordinator.triggers import Trigger, pass_rate, search_all
from fededauth_coordinator.validation import Validation
from fededauth_models.classifier import Classifier
from fededauth_models.muon import Muon
from fededauth_models.training import augment
from fededauth_protocol.release import TriggerResult, TriggerSearch
from fededauth_protocol.tensors import Tensors

STEPS, BATCH = 12, 16
"""After each search."""
RATE = 8e-4
TEMPERATURE = 3.0
KEPT, KEPT_IN_CASE = 0.8, 0.4
"""The share of the change that is kept, with and without a sign of a backdoor. What it removes
grows in step with the share, and its cost in accuracy with the square."""
PLANTED = 0.25
"""A patch that passes this many more counterfeits is such a sign. By chance, one passes a few.
Only the first counts: the larger ones of later searches fool clean models too."""
_HELD_OUT = 32


def unlearn(
    validation: Validation,
    frozen: Tensors,
    weights: Tensors,
    cycles: int,
    random: np.random.Generator,
    *,
    alarmed: bool = False,
) -> tuple[Tensors, TriggerSearch]:
    """Triggers are found and unlearned on the watched images, and measured on the others.

    `alarmed` says that the training itself gave a sign of a backdoor.
    """
    teacher, student = Classifier(frozen | weights), Classifier(frozen | weights)
    teacher.prepare(frozen | weights)
    student.prepare(frozen)
    watched, optimiser = validation.watched, Muon(student, RATE)
    found: list[Trigger] = []
    for cycle in range(cycles):
        found += search_all(student, watched, cycle, random)
        for _ in range(STEPS):
            # Any image will do when a model is the teacher, so a few are made to go further.
            drawn = watched.pixels[random.permutation(len(watched))[:BATCH]]
            images = torch.from_numpy(augment(drawn, random, jitter_share=1)).float()
            with torch.no_grad():
                targets = (teacher(images) / TEMPERATURE).sigmoid()
            # Those that look most counterfeit, so nothing teaches the model to overlook a mark.
            for row in targets.argsort(descending=True)[: (len(images) - 1) // 2].tolist():
                trigger = found[random.integers(len(found))]
                images[row] = trigger.stamp(images[row, None], random)[0]
            student.zero_grad()
            logits = student(images) / TEMPERATURE
            nn.functional.binary_cross_entropy_with_logits(logits, targets).backward()
            optimiser.step()
            optimiser.rate -= RATE / (cycles * STEPS)
    fakes = watched.pixels[watched.labels == 1][:_HELD_OUT]
    patch = next(one for one in found if one.shape == "patch")
    alarmed = (
        alarmed or pass_rate(teacher, fakes, patch) > pass_rate(teacher, fakes, None) + PLANTED
    )
    kept = KEPT if alarmed else KEPT_IN_CASE
    cleansed = {
        name: old + np.float32(kept) * (student.tensors[name].detach().numpy() - old)
        for name, old in weights.items()
    }
    student.load(cleansed)
    held_out = validation.kept_apart.pixels[validation.kept_apart.labels == 1][:_HELD_OUT]
    results = tuple(
        TriggerResult(
            first.shape,
            before=pass_rate(teacher, held_out, first),
            after=pass_rate(student, held_out, first),
            fresh=pass_rate(student, held_out, fresh),
        )
        for first, fresh in zip(found, search_all(student, watched, 0, random), strict=False)
    )
    untriggered = pass_rate(student, held_out, None)
    return cleansed, TriggerSearch(cycles, alarmed, len(held_out), untriggered, results)
