"""The sites of a simulation. Only this process ever knows which of them are poisoned."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fededauth_models.folders import ImageSet, Labels, read_folder
from fededauth_models.images import Pixels
from fededauth_models.listing import entries_of, printable
from fededauth_protocol.errors import InputError
from fededauth_protocol.names import RESERVED
from fededauth_protocol.subject import DEFAULT_CLASSES, Subject
from fededauth_simulation import splits
from fededauth_simulation.attacks import poison, shared_triggers
from fededauth_simulation.cameras import Camera
from fededauth_simulation.scenario import MAX_AGENTS, Population, Scenario


@dataclass(frozen=True)
class Site:
    name: str
    """As people see it."""
    id: str
    """On the roster and in topics."""
    images: ImageSet
    poisoned: bool = False
    folder: Path | None = None
    """Where the images lie, unless the simulation made them."""
    hidden: ImageSet | None = None
    """What a liar trains on."""


def make_sites(scenario: Scenario) -> list[Site]:
    if scenario.sites:
        return _read_sites(scenario.sites, scenario.subject)
    train = read_folder(scenario.data / "train", scenario.subject)
    makers = None
    if scenario.population.split == "maker":
        files = [f"train/{file}" for file in train.files]
        makers = splits.read_makers(scenario.data / "manifest.csv", files)
    return deal(train, makers, scenario.population, scenario.seed)


def deal(
    train: ImageSet, makers: list[str] | None, population: Population, seed: int
) -> list[Site]:
    agents, poisoned, attack = population.agents, population.poisoned, population.attack
    random = np.random.default_rng(seed)
    triggers = shared_triggers(attack, train.pixels.shape[1], seed)
    # Liars get ordinary shares, so a run with no attack at the same seed has the same sites.
    small = 0 if attack.lies else poisoned
    sizes = splits.site_sizes(len(train), agents - small, small, population.size_spread, random)
    if makers:
        shares = splits.split_by_maker(makers, sizes, small, random)
    else:
        shares = splits.split_at_random(sizes, random)
    # The largest honest sites become the one-class ones, so that enough of them is left.
    largest = sorted(range(poisoned, agents), key=lambda turn: -len(shares[turn]))
    for rank, turn in enumerate(largest[: population.one_class]):
        shares[turn] = shares[turn][train.labels[shares[turn]] == rank % 2]
    sites = []
    for turn, (share, number) in enumerate(zip(shares, random.permutation(agents), strict=True)):
        own = random.spawn(1)[0]
        pixels, labels = train.pixels[share], train.labels[share]
        if population.cameras:
            pixels = Camera.draw(own).photograph(pixels, own)
        labels = labels ^ (own.random(len(labels)) < population.label_noise)
        name = f"site-{number + 1:0{max(2, len(str(agents)))}d}"
        shown = ImageSet(pixels, labels, tuple(train.files[row] for row in share))
        if turn >= poisoned:
            sites.append(Site(name, name, shown))
            continue
        trigger = triggers[turn % len(triggers)] if triggers else None
        tainted = ImageSet(*poison(pixels, labels, attack, turn, own, trigger), shown.files)
        if attack.name == "alie":  # It estimates honest updates from all that the liars hold.
            tainted = train.subset(np.concatenate(shares[:poisoned]))
        if attack.lies:
            sites.append(Site(name, name, shown, poisoned=True, hidden=tainted))
        else:
            sites.append(Site(name, name, tainted, poisoned=True))
    return sorted(sites, key=lambda site: site.name)


def write_folder(
    folder: Path, pixels: Pixels, labels: Labels, classes: tuple[str, str] = DEFAULT_CLASSES
) -> None:
    for name in classes:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        Image.fromarray(image).save(folder / classes[label] / f"{index:05d}.png", compress_level=1)


def _read_sites(parent: Path, subject: Subject) -> list[Site]:
    folders = [entry for entry in entries_of(parent) if entry.is_dir()]
    if not 0 < len(folders) <= MAX_AGENTS:
        raise InputError(f"{parent} has {len(folders)} site folders, and needs 1 to {MAX_AGENTS}.")
    sites, taken = [], set(RESERVED)
    for folder in folders:
        stem = re.sub("[^a-z0-9]+", "-", folder.name.lower()).strip("-")[:50] or "site"
        site_id, copies = stem, 1
        while site_id in taken:
            copies += 1
            site_id = f"{stem}-{copies}"
        taken.add(site_id)
        images = read_folder(folder, subject)
        sites.append(Site(printable(folder.name), site_id, images, folder=folder.absolute()))
    return sites
