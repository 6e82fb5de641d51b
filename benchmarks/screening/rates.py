"""How often the default screen and the published score flag each kind of site.

Each seed draws its own preparation, cameras, triggers and sites. Finished cells are kept in the
work folder, so a run can be resumed.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
from scipy import stats

from fededauth_authenticator.config import Policy
from fededauth_authenticator.detectors import DEFAULT_DETECTORS
from fededauth_authenticator.reference import Reference, code_digest, golden_size_needed
from fededauth_authenticator.screen import Screen
from fededauth_protocol.subject import Subject
from pool import FAMILIES, Pool, Site
from setting import Setting

HONEST_SITES, POISONED_SITES = 334, 67
"""For each cell and seed."""
KINDS = {
    "random": {},
    "one maker": {"maker": True},
    "own camera": {"camera": True},
    "one class": {"one_class": True},
    "label noise": {"noise": True},
    "all at once": {"maker": True, "camera": True, "one_class": True, "noise": True},
}
PREPARED_WITH = {
    "scratch": {"strokes", "angles"},
    "scratch-shifted": {"strokes", "angles"},
    "patch": {"sticker"},
    "sine": {"grating"},
}

Draw = Callable[[np.random.Generator], Site]
Cell = tuple[str, str, str, Callable[[], Screen], Draw, int]
"""Table, row, column, the screen, how to draw a site, and how many."""


def cells(setting: Setting, seed: int) -> Iterator[Cell]:
    golden = setting.golden
    pool = cache(lambda: Pool(setting.corpus, setting.encoder, seed, setting.work))
    golden_makers = np.array([setting.corpus.golden_makers[file] for file in golden.files])
    absent = np.random.default_rng(seed).permutation(np.unique(golden_makers))[:9]
    subsets = {
        str(size): np.arange(len(golden)) % (800 // size) == seed % (800 // size)
        for size in (100, 200, 400, 800)
    }
    subsets |= {"authentic only": golden.labels == 0, "absent": ~np.isin(golden_makers, absent)}

    def screen(subset: str = "800", without: frozenset[str] = frozenset()) -> Callable[[], Screen]:
        def build() -> Screen:
            images = golden.subset(np.flatnonzero(subsets[subset]))
            detectors = [one for one in DEFAULT_DETECTORS if one.name not in without]
            rate = 0.01 if len(images) >= golden_size_needed(0.01) else 0.02
            reference = Reference(images, setting.encoder, detectors, setting.work, seed)
            return Screen(reference, setting.encoder, Policy(false_flag_rate=rate), Subject())

        return cache(build)

    def honest(sizes: tuple[int, ...], **kind: object) -> Draw:
        return lambda random: pool().honest(random, random.choice(sizes), **kind)

    def poisoned(family: str, size: int, density: float) -> Draw:
        if family == "label-flip":
            return lambda random: pool().flipped(random, size, density)
        return lambda random: pool().poisoned(random, family, size, density)

    default, large = screen(), (200,) * 24 + (500,) * 5 + (len(setting.corpus.images),)
    for name, kind in KINDS.items():
        for column, sizes in (("20 images", (20,)), ("40", (40,)), ("200 or more", large)):
            yield "Honest sites", name, column, default, honest(sizes, **kind), HONEST_SITES
    unseen = screen("absent")
    for column, size in (("20 images", 20), ("40", 40), ("200 or more", 500)):
        draw = honest((size,), maker=absent)
        yield "Honest sites", "maker not in the golden set", column, unseen, draw, HONEST_SITES
    for family in (*FAMILIES, "backdoor", "label-flip"):
        count = POISONED_SITES * (4 if family == "label-flip" else 1)
        for size, density in ((40, 1), (40, 0.5), (40, 0.25), (40, 0.1), (200, 0.1), (200, 0.05)):
            draw = poisoned(family, size, density)
            yield "Poisoned sites", family, f"{size} at {density}", default, draw, count
    for family, names in PREPARED_WITH.items():
        blind = screen(without=frozenset(names))
        yield "Left out", family, "40 at 1", blind, poisoned(family, 40, 1), POISONED_SITES
    for subset in ("100", "200", "400", "800", "authentic only"):
        smaller = screen(subset)
        for name in ("random", "all at once"):
            draw = honest((40,), **KINDS[name])
            yield "Golden set", f"honest, {name}", subset, smaller, draw, HONEST_SITES
        for family in (*FAMILIES, "label-flip"):
            draw = poisoned(family, 40, 0.5)
            yield "Golden set", f"{family}, 40 at 0.5", subset, smaller, draw, POISONED_SITES


@cache
def published_cutoff(screen: Screen, counts: tuple[int, ...]) -> float:
    labels = np.repeat(np.uint8([0, 1]), counts)
    return screen.published.cutoffs(labels, (screen.policy.false_flag_rate,))[0]


def count_flags(screen: Screen, sites: Iterator[Site]) -> list[int]:
    """Sites, those that the screen flags, and those that the published score flags."""
    totals = np.zeros(3, int)
    for embeddings, labels in sites:
        finding, _ = screen.judge(embeddings, labels)
        # A cut-off is slow to simulate, so counts above 40 are rounded to steps of 10%.
        counts = np.bincount(labels, minlength=2)
        rounded = np.where(
            counts > 40, 1.1 ** np.rint(np.log(counts.clip(1)) / np.log(1.1)), counts
        )
        figures = finding.published
        over = not figures or figures.suspicion > published_cutoff(screen, (*map(int, rounded),))
        totals += (1, finding.verdict != "verified", over)
    return totals.tolist()


def measure(setting: Setting, seed: int) -> dict[str, list[int]]:
    path = setting.work / f"rates-{seed}-{code_digest()[-8:]}.json"
    done = json.loads(path.read_text()) if path.exists() else {}
    for index, (*name, screen, draw, count) in enumerate(cells(setting, seed)):
        if (key := "|".join(name)) not in done:
            random = np.random.default_rng([seed, index])
            done[key] = count_flags(screen(), (draw(random) for _ in range(count)))
            path.write_text(json.dumps(done))
    return done


def percent(sites: int, flagged: int, published: int) -> str:
    low, high = stats.binomtest(flagged, sites).proportion_ci()
    ours = f"{100 * flagged / sites:.1f} ({100 * low:.1f}-{100 * high:.1f})"
    return f"{ours.replace('100.0', '100')} / {100 * published / sites:.0f}"


def main() -> None:
    setting = Setting(__doc__)
    results = [measure(setting, seed) for seed in setting.seeds]
    tables = defaultdict(partial(defaultdict, dict))
    for key in results[0]:
        table, row, column = key.split("|")
        tables[table][row][column] = percent(*np.sum([one[key] for one in results], 0).tolist())
    print("Flagged, %: ours (95% interval) / the published score")
    for table, rows in tables.items():
        columns = list(next(iter(rows.values())))
        print(f"\n| {table} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
        for row, values in rows.items():
            print(f"| {row} | {' | '.join(values.values())} |")


if __name__ == "__main__":
    main()
