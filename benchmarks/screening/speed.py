"""Embedding speed as a ratio to ViT-B/16 in torch, and the time to prepare and to judge."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import timm
import torch

from fededauth_authenticator.config import Policy
from fededauth_authenticator.detectors import DEFAULT_DETECTORS
from fededauth_authenticator.reference import Reference
from fededauth_authenticator.screen import Screen
from fededauth_protocol.subject import Subject
from fededauth_simulation.chips import MAKERS
from fededauth_simulation.demo import photograph
from setting import Setting


def cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def main() -> None:
    setting = Setting(__doc__)
    torch.set_num_threads(1)
    embed, images = setting.encoder.embed, setting.corpus.images
    baseline, batch = timm.create_model("vit_base_patch16_224").eval(), torch.randn(8, 3, 224, 224)
    with torch.inference_mode():  # In turns, so that both meet the same conditions.
        turns = [
            (
                8 / cpu_seconds(lambda: baseline(batch)),
                512 / cpu_seconds(lambda: embed(images.pixels[:512])),
            )
            for _ in range(4)
        ]
    theirs, ours = map(median, zip(*turns[1:], strict=True))
    print(f"Images per CPU-second: {ours:.0f}; ViT-B/16 {theirs:.2f}; ratio {ours / theirs:.0f}")

    with tempfile.TemporaryDirectory() as cache:

        def prepare() -> Screen:
            reference = Reference(setting.golden, setting.encoder, DEFAULT_DETECTORS, Path(cache))
            return Screen(reference, setting.encoder, Policy(), Subject())

        first, again = cpu_seconds(prepare), cpu_seconds(prepare)
        screen = prepare()
    print(f"Preparing from {len(setting.golden)} images: {first:.1f} s; cached {again:.1f} s")

    # No corpus here has 10,000 distinct photos, so drawn chips make up the number.
    random = np.random.default_rng(0)
    drawn = [
        photograph(MAKERS[i % len(MAKERS)], False, random) for i in range(10_000 - len(images))
    ]
    embeddings = embed(np.concatenate([images.pixels, np.array(drawn)]))
    labels = np.r_[images.labels, np.zeros(len(drawn), np.uint8)]
    for size in (40, 1000, 10_000):
        judge = partial(screen.judge, embeddings[:size], labels[:size])
        print(f"A verdict on {size}: {median(cpu_seconds(judge) for _ in range(5)):.3f} s")


if __name__ == "__main__":
    main()
