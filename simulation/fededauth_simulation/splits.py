"""Deal training images out to sites. No image goes to two."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fededauth_models.sheets import FILE_COLUMN, read_sheet
from fededauth_protocol.errors import InputError

Indexes = NDArray[np.intp]

SMALLEST_SITE = 20
POISONED_SIZE = 0.45
"""Of the mean size. Five such sites in 50 hold 4.5% of the data, as in the paper."""


def site_sizes(
    images: int, honest: int, poisoned: int, spread: float, random: np.random.Generator
) -> list[int]:
    """Log-normal sizes that add up to `images`, with the poisoned sites first."""
    sites = honest + poisoned
    if images < sites * SMALLEST_SITE:
        raise InputError(
            f"{sites} sites need at least {sites * SMALLEST_SITE} training images, and there are "
            f"{images}. Use at most {images // SMALLEST_SITE} agents."
        )
    tainted = max(round(POISONED_SIZE * images * poisoned / sites), poisoned * SMALLEST_SITE)
    tainted = tainted if honest else images
    return [
        *_unequal(tainted, poisoned, spread / 2, random),
        *_unequal(images - tainted, honest, spread, random),
    ]


def _unequal(total: int, parts: int, spread: float, random: np.random.Generator) -> list[int]:
    if not parts:
        return []
    shares = np.cumsum(random.lognormal(0, spread, parts))
    edges = np.rint(shares / shares[-1] * (total - parts * SMALLEST_SITE)).astype(int)
    return [int(extra) + SMALLEST_SITE for extra in np.diff(edges, prepend=0)]


def split_at_random(sizes: list[int], random: np.random.Generator) -> list[Indexes]:
    return np.split(random.permutation(sum(sizes)), np.cumsum(sizes)[:-1])


def split_by_maker(
    makers: list[str], sizes: list[int], poisoned: int, random: np.random.Generator
) -> list[Indexes]:
    """One maker a site wherever the numbers allow. Only poisoned sites keep their given size."""
    names = np.array(makers)
    groups = [random.permutation(np.flatnonzero(names == name)) for name in np.unique(names)]

    def merge_smallest() -> None:
        groups.sort(key=len)
        groups[:2] = [random.permutation(np.concatenate(groups[:2]))]

    sites = []
    for size in sizes[:poisoned]:
        while not (large := [i for i, group in enumerate(groups) if len(group) >= size]):
            merge_smallest()
        index = random.choice(large)
        sites.append(groups[index][:size])
        groups[index] = groups[index][size:]
    honest = len(sizes) - poisoned
    if not honest:
        return sites
    while len(groups) > honest or min(map(len, groups)) < SMALLEST_SITE:
        merge_smallest()
    while len(groups) < honest:
        groups.sort(key=len)
        largest = groups.pop()
        if len(largest) < 2 * SMALLEST_SITE:
            raise InputError(f"There are too few images of each maker for {len(sizes)} sites.")
        cut = round(len(largest) * random.uniform(0.35, 0.65))
        groups += np.split(largest, [np.clip(cut, SMALLEST_SITE, len(largest) - SMALLEST_SITE)])
    return sites + [groups[index] for index in random.permutation(honest)]


def read_makers(manifest: Path, files: list[str]) -> list[str]:
    """The maker of each file, from a CSV with the columns file and maker."""
    if not manifest.is_file():
        raise InputError(f"--split maker needs {manifest}, which does not exist.")
    maker_of: dict[str, str] = {}
    for _, (file, maker) in read_sheet(manifest, FILE_COLUMN, ("maker",)):
        file, maker = file.replace("\\", "/").removeprefix("./"), maker.casefold()
        if file and maker and maker_of.setdefault(file, maker) != maker:
            raise InputError(f"{manifest} gives two makers for {file}.")
    if missing := [file for file in files if file not in maker_of]:
        raise InputError(f"{manifest} gives no maker for {missing[0]} ({len(missing)} in all).")
    return [maker_of[file] for file in files]
