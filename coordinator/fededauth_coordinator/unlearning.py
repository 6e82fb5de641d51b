"""Unlearn the triggers that a search finds.

It uses no labels. The model learns to answer a stamped image as it used to answer the clean one, so
a few validation images cannot pull it away from what the sites taught.
"""

import numpy as np
import torch
from torch import Tensor, nn

from fededauth_coordinator.triggers import Trigger, pass_rate, search_all
from fededauth_coordinator.validation import Validation
from fededauth_models.classifier import Classifier
from fededauth_models.images import Pixels
from fededauth_models.muon import Muon
from fededauth_models.training import augment
from fededauth_protocol.release import TriggerResult, TriggerSearch
from fededauth_protocol.tensors import Tensors

STEPS, BATCH = 12, 16
"""After each search."""
RATE = 8e-4
TEMPERATURE = 3.0
KEPT = 0.8
"""The share of the change that is kept. The rest removes little more, and costs accuracy."""
_SHIFT = 6
_HELD_OUT = 32


def unlearn(
    validation: Validation,
    frozen: Tensors,
    weights: Tensors,
    cycles: int,
    random: np.random.Generator,
) -> tuple[Tensors, TriggerSearch]:
    """Triggers are found and unlearned on the watched images, and measured on the others."""
    teacher, student = Classifier(frozen | weights), Classifier(frozen | weights)
    student.prepare(frozen, torch.device("cpu"), winograd=True)
    watched, optimiser = validation.watched, Muon(student, RATE)
    found: list[Trigger] = []
    for cycle in range(cycles):
        found += search_all(student, watched, cycle, random)
        for _ in range(STEPS):
            images = _varied(watched.pixels[random.permutation(len(watched))[:BATCH]], random)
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
    cleansed = {
        name: old + np.float32(KEPT) * (student.tensors[name].detach().numpy() - old)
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
    return cleansed, TriggerSearch(cycles, len(held_out), untriggered, results)


def _varied(pixels: Pixels, random: np.random.Generator) -> Tensor:
    """Any image will do when a model is the teacher, so a few are made to go further."""
    size, border = pixels.shape[1], (_SHIFT, _SHIFT)
    padded = np.pad(augment(pixels, random), ((0, 0), border, border, (0, 0)), "reflect")
    corners = random.integers(2 * _SHIFT + 1, size=(len(pixels), 2))
    images = [
        image[top : top + size, left : left + size, random.permutation(3)]
        * random.uniform(0.7, 1.3)
        for image, (top, left) in zip(padded, corners, strict=True)
    ]
    return torch.from_numpy(np.stack(images).clip(0, 255)).float()
