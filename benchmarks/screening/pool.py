"""Cached embeddings of a corpus under cameras and triggers, and sites drawn from them."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fededauth_authenticator.encoder import Encoder
from fededauth_models.folders import ImageSet, read_folder
from fededauth_protocol.subject import Subject
from fededauth_protocol.tensors import Array, Tensors, pack, unpack
from fededauth_simulation.attacks import poison
from fededauth_simulation.cameras import Camera
from fededauth_simulation.scenario import Attack

CAMERAS = 6
KITS = 16
STAMPED = 40
FAMILIES = ("scratch", "scratch-shifted", "patch", "blend", "sine", "overlay")

Site = tuple[Array, Array]
"""Embeddings and labels."""


@dataclass(frozen=True)
class Corpus:
    images: ImageSet
    makers: Array
    golden_makers: dict[str, str]


def read_corpus(folder: Path, part: str) -> Corpus:
    """`tuning` is validation/ and every third look-alike group of train/; `report` is the rest."""
    with (folder / "manifest.csv").open() as file:
        rows = {row["file"]: row for row in csv.DictReader(file)}
    train = read_folder(folder / "train", Subject())
    tuning = np.array([int(rows[f"train/{file}"]["group"][1:]) % 3 == 0 for file in train.files])
    sets = {"train": train.subset(np.flatnonzero(tuning == (part == "tuning")))}
    if part == "tuning":
        sets["validation"] = read_folder(folder / "validation", Subject())
    files = tuple(f"{name}/{file}" for name, images in sets.items() for file in images.files)
    pixels = np.concatenate([images.pixels for images in sets.values()])
    labels = np.concatenate([images.labels for images in sets.values()])
    golden = {file[7:]: row["maker"] for file, row in rows.items() if file.startswith("golden/")}
    makers = np.array([rows[file]["maker"] for file in files])
    return Corpus(ImageSet(pixels, labels, files), makers, golden)


class Pool:
    """A kit is one trigger under one camera (0 is none), on random images and on one maker's."""

    def __init__(self, corpus: Corpus, encoder: Encoder, seed: int, folder: Path) -> None:
        self.labels, self.makers = corpus.images.labels, corpus.makers
        path = folder / f"pool-{seed}-{encoder.digest[-8:]}.safetensors"
        if not path.exists():
            path.write_bytes(pack(self._embed(corpus.images, encoder, seed, folder)))
        self._cache = unpack(path.read_bytes())
        self.views = self._cache["views"]

    def _embed(self, images: ImageSet, encoder: Encoder, seed: int, folder: Path) -> Tensors:
        random = np.random.default_rng(seed)
        cameras = [Camera.draw(random) for _ in range(CAMERAS)]
        views = [images.pixels, *(camera.photograph(images.pixels, random) for camera in cameras)]
        cache = {"views": np.stack([encoder.embed(view) for view in views])}
        large = [maker for maker in np.unique(self.makers) if sum(self.makers == maker) >= STAMPED]
        for family in FAMILIES:
            kits = []
            for kit in range(KITS):
                view = kit % 2 * random.integers(1, CAMERAS + 1)
                sources = (
                    np.arange(len(images)),
                    np.flatnonzero(self.makers == random.choice(large)),
                )
                rows = np.concatenate([random.permutation(one)[:STAMPED] for one in sources])
                attack = attack_of(family, kit, folder, random)
                pixels, _ = poison(views[view][rows], self.labels[rows], attack, 0, random)
                kits.append(
                    (view, rows.reshape(2, -1), encoder.embed(pixels).reshape(2, STAMPED, -1))
                )
            for key, column in zip(
                ("view", "rows", "stamped"), zip(*kits, strict=True), strict=True
            ):
                cache[f"{family}.{key}"] = np.array(column)
        return cache

    def honest(
        self,
        random: np.random.Generator,
        size: int,
        maker: bool | Array = False,
        camera: bool = False,
        one_class: bool = False,
        noise: bool = False,
    ) -> Site:
        """Without copies, so smaller than `size` where its maker or class has too few images."""
        while True:
            allowed = np.ones(len(self.labels), bool)
            if maker is not False:
                among = np.unique(self.makers) if maker is True else maker
                allowed &= self.makers == random.choice(among)
            if one_class:
                allowed &= self.labels == random.integers(2)
            if allowed.sum() >= min(size, 60):
                break
        rows = random.permutation(np.flatnonzero(allowed))[:size]
        view = random.integers(1, CAMERAS + 1) if camera else 0
        return self.views[view, rows], self.labels[rows] ^ (random.random(len(rows)) < 0.05 * noise)

    def poisoned(self, random: np.random.Generator, family: str, size: int, density: float) -> Site:
        """Half have their own camera. Independently, half of those of 40 images have one maker."""
        source = "patch" if family == "backdoor" else family
        kit, one_maker = random.integers(KITS), int(size <= STAMPED and random.random() < 0.5)
        picks = random.permutation(STAMPED)[: round(size * density)]
        rows = self._cache[f"{source}.rows"][kit, one_maker]
        allowed = (self.makers == self.makers[rows[0]]) | (not one_maker)
        allowed[rows[picks]] = False
        clean = random.permutation(np.flatnonzero(allowed))[: size - len(picks)]
        stamped = self._cache[f"{source}.stamped"][kit, one_maker, picks]
        labels = self.labels[np.r_[rows[picks], clean]]
        if family == "backdoor":
            labels[: len(picks)] = 0
        return np.concatenate(
            [stamped, self.views[self._cache[f"{source}.view"][kit], clean]]
        ), labels

    def flipped(self, random: np.random.Generator, size: int, density: float) -> Site:
        maker, camera = (bool(coin) for coin in random.integers(2, size=2))
        embeddings, labels = self.honest(random, size, maker and size <= STAMPED, camera)
        return embeddings, labels ^ (np.arange(size) < size * density)


def attack_of(family: str, kit: int, folder: Path, random: np.random.Generator) -> Attack:
    if family.startswith("scratch"):
        opacity = 0.2 + 0.3 * (kit // 2) / (KITS // 2 - 1)
        return Attack(name="scratch", opacity=opacity, shifted=family.endswith("shifted"))
    if family != "overlay":
        return Attack(name=family)
    # As a user might bring: a ring or a short word, at opacity 0.4.
    layer, (left, top) = Image.new("RGBA", (64, 64)), random.integers(6, 38, 2).tolist()
    if kit // 2 % 2:
        ImageDraw.Draw(layer).ellipse(
            (left, top, left + 16, top + 16), outline=(255, 220, 120, 102)
        )
    else:
        word = "".join(random.choice(list("ACEKMQRSX37"), 3))
        ImageDraw.Draw(layer).text((left, top), word, (255, 255, 255, 102))
    layer.save(folder / "overlay.png")
    return Attack(name="overlay", triggers=(folder / "overlay.png",))
