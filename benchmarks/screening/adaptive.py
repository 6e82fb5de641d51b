"""An attacker who has the encoder, and shapes its trigger to move embeddings as little as it can.

The trigger's strength is held fixed, and it may not simply be a tint, which the encoder removes.
Whether a model would learn such a trigger is not measured here.
"""

import numpy as np
import torch
from torch import Tensor

from fededauth_authenticator.config import Policy
from fededauth_authenticator.detectors import DEFAULT_DETECTORS
from fededauth_authenticator.reference import Reference
from fededauth_authenticator.screen import Screen
from fededauth_protocol.subject import Subject
from leakage import torch_encoder
from rates import count_flags, percent
from setting import Setting

SHAPES = {"whole image, RMS 0.023 (as blend)": (64, 0.023), "8x8 patch, RMS 0.2": (8, 0.2)}
STEPS, STAMPED, SITES = 120, 400, 100


def trigger_of(raw: Tensor, strength: float) -> Tensor:
    pattern = raw - raw.mean((0, 1))
    margin = 64 - len(raw)
    placed = (0, 0, margin // 4, margin - margin // 4, margin // 4, margin - margin // 4)
    return torch.nn.functional.pad(
        255 * strength * pattern / pattern.square().mean().sqrt(), placed
    )


def optimise(raw: Tensor, strength: float, own: Tensor) -> Tensor:
    """Minimises the length of the mean displacement, which is what a site's images would share."""
    encoder = torch_encoder()
    clean = encoder(own)
    raw = raw.clone().requires_grad_()
    optimiser = torch.optim.Adam([raw], 0.2)
    for _ in range(STEPS):
        rows = torch.randperm(len(own))[:16]
        moved = encoder((own[rows] + trigger_of(raw, strength)).clip(0, 255)) - clean[rows]
        optimiser.zero_grad()
        (moved.mean(0) / clean.std(0)).square().mean().backward()
        optimiser.step()
    return raw.detach()


def main() -> None:
    setting = Setting(__doc__)
    seed, images, embed = setting.seeds[0], setting.corpus.images, setting.encoder.embed
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    reference = Reference(setting.golden, setting.encoder, DEFAULT_DETECTORS, setting.work, seed)
    screen = Screen(reference, setting.encoder, Policy(), Subject())
    pixels = images.pixels[:STAMPED]
    clean = embed(pixels)
    print("| Trigger | 40 at 1 | 40 at 0.5 | 40 at 0.25 |\n|---|---|---|---|")
    for name, (side, strength) in SHAPES.items():
        start = torch.randn(side, side, 3)
        shaped = optimise(start, strength, torch.tensor(pixels[:200]).float())
        for stage, raw in (("random", start), ("optimised", shaped)):
            marked = np.rint(pixels + trigger_of(raw, strength).numpy()).clip(0, 255)
            stamped, cells = embed(marked.astype(np.uint8)), []
            for density in (1, 0.5, 0.25):
                is_stamped = (np.arange(40) < 40 * density)[:, None]
                picks = [random.permutation(STAMPED)[:40] for _ in range(SITES)]
                sites = (
                    (np.where(is_stamped, stamped[r], clean[r]), images.labels[r]) for r in picks
                )
                cells.append(percent(*count_flags(screen, sites)))
            print(f"| {name}, {stage} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
