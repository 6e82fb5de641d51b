"""How the releases of finished runs judge parts and lots: as they are, on benches, under other
cameras, and when a photo is unusable. Every photo goes through `fededauth.inspect`, as a file.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

import fededauth
from benches import GROUNDS, on_bench
from fededauth_agent.inspection.findings import Counts
from fededauth_agent.inspection.rule import judge_lot, limits_for
from fededauth_models.folders import read_folder
from fededauth_protocol.subject import Subject
from fededauth_simulation.cameras import Camera
from fededauth_simulation.splits import read_makers
from strangers import STRANGERS
from unusable import spoil

LOT, LOTS, CAMERAS, SPOILT = 119, 2000, 4, 100
VERDICTS = ("no-indication", "review", "suspect", "cannot-assess")


class Bench:
    def __init__(self, run: Path, labels: np.ndarray, seed: int) -> None:
        self._release = {"model": run / "release", "trust": run / "trust.json"}
        self._labels, self._random = labels, np.random.default_rng(seed)
        self.figures: dict[str, list[float]] = {}

    def judge(self, photos: Iterable[Image.Image], suffix: str = "png") -> np.recarray:
        with tempfile.TemporaryDirectory() as folder:
            for number, photo in enumerate(photos):
                photo.save(Path(folder) / f"{number:05}.{suffix}", quality=95)
            result = fededauth.inspect(folder, **self._release)
        self._flag_rate = result.model.rates.sound_flagged
        rows = [(part.score, part.verdict) for part in result.parts]
        return np.rec.fromrecords(rows, names=["score", "verdict"])

    def parts(self, name: str, found: np.recarray, labels: np.ndarray) -> None:
        assessed = found.verdict != "cannot-assess"
        right = (found.score >= 0.5) == labels
        suspect = found.verdict == "suspect"
        flagged = (found.score >= 0.5)[assessed & (labels == 0)]
        shares = (right[assessed], ~assessed, flagged, suspect[labels == 0], suspect[labels == 1])
        self.figures[f"Parts: {name}"] = [share.mean() for share in shares]

    def lots(self, name: str, pools: list[tuple[np.ndarray, np.ndarray]], *, again: bool) -> None:
        """A pool is verdicts and labels. With `again`, a lot may repeat a photo."""
        for kind, fakes in (("sound", 0), ("one counterfeit", 1), ("12 counterfeits", 12)):
            tally: Counter[str] = Counter()
            for _ in range(LOTS):
                verdicts, labels = pools[self._random.integers(len(pools))]
                drawn: Counter[str] = Counter()
                for label, count in enumerate((LOT - fakes, fakes)):
                    drawn.update(self._random.choice(verdicts[labels == label], count, again))
                counts = Counts(*(drawn[verdict] for verdict in VERDICTS))
                limits = limits_for(counts.assessed, counts.assessed, self._flag_rate)
                tally[judge_lot(counts, limits)] += 1
            self.figures[f"Lots: {name}, {kind}"] = [tally[one] / LOTS for one in VERDICTS]

    def measure(self, pixels: np.ndarray, makers: np.ndarray, scenes: list[Path]) -> None:
        plain = self.judge(map(Image.fromarray, pixels))
        self.parts("as they are", plain, self._labels)
        self.lots("mixed", [(plain.verdict, self._labels)], again=False)
        self._under_cameras(pixels, makers)
        self._on_benches(pixels)
        third = slice(len(pixels) // 3)
        self._in_other_forms(pixels[third], self._labels[third], plain[third])
        some = self._random.permutation(pixels)[:SPOILT]
        for kind, spoilt in spoil(some, scenes, self._random.integers(99)):
            refused = self.judge(map(Image.fromarray, spoilt)).verdict == "cannot-assess"
            self.figures[f"Unusable: {kind}"] = [refused.mean()]

    def _under_cameras(self, pixels: np.ndarray, makers: np.ndarray) -> None:
        labels, random = self._labels, self._random
        shots = [
            self.judge(map(Image.fromarray, Camera.draw(random).photograph(pixels, random)))
            for _ in range(CAMERAS)
        ]
        self.parts(
            "other cameras", np.concatenate(shots).view(np.recarray), np.tile(labels, CAMERAS)
        )
        worst = min(shots, key=lambda shot: ((shot.score >= 0.5) == labels).mean())
        self.parts("the worst camera", worst, labels)
        self.lots("one camera", [(shot.verdict, labels) for shot in shots], again=False)
        each = [makers == maker for maker in np.unique(makers)]
        each = [rows for rows in each if np.bincount(labels[rows], minlength=2).min() >= 5]
        pools = [(shot.verdict[rows], labels[rows]) for shot in shots for rows in each]
        self.lots("one camera and maker", pools, again=True)
        for name, shoot in STRANGERS.items():
            self.parts(name, self.judge(shoot(Image.fromarray(chip)) for chip in pixels), labels)

    def _on_benches(self, pixels: np.ndarray) -> None:
        photos = (
            on_bench(chip, GROUNDS[row % len(GROUNDS)], self._random, tilt=30 * (row % 2))
            for row, chip in enumerate(pixels)
        )
        found = self.judge(photos, "jpg")
        self.parts("on benches", found, self._labels)
        self.lots("on benches", [(found.verdict, self._labels)], again=False)

    def _in_other_forms(self, pixels: np.ndarray, labels: np.ndarray, plain: np.recarray) -> None:
        self.parts("a third, as they are", plain, labels)
        lossy = self.judge(map(Image.fromarray, pixels), "jpg")
        self.parts("that third, as JPEG", lossy, labels)
        moved = np.abs(lossy.score - plain.score)
        self.figures["JPEG's change in score: mean, 95th percentile"] = [
            *(moved.mean(), np.quantile(moved, 0.95))
        ]
        large = (
            Image.fromarray(chip).resize((320, 320), Image.Resampling.LANCZOS) for chip in pixels
        )
        self.parts("that third, enlarged", self.judge(large, "bmp"), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument(
        "--part", default="test", help="Tune on golden, which no model learns from."
    )
    parser.add_argument(
        "--scenes",
        type=Path,
        nargs="*",
        default=[],
        help="Folders of photos that are not of chips.",
    )
    options = parser.parse_args()
    images = read_folder(options.corpus / options.part, Subject())
    files = [f"{options.part}/{file}" for file in images.files]
    makers = np.array(read_makers(options.corpus / "manifest.csv", files))
    benches = [Bench(run, images.labels, seed) for seed, run in enumerate(options.runs)]
    for bench in benches:
        bench.measure(images.pixels, makers, options.scenes)
    print("Parts: right if assessed; not assessed; sound: flagged, suspect; counterfeit: suspect")
    print("Lots:", "; ".join(VERDICTS))
    print("In percent: the mean over the runs, then each run")
    for name in benches[0].figures:
        columns = 100 * np.array([bench.figures[name] for bench in benches]).T
        cells = (f"{one.mean():.1f} ({', '.join(f'{x:.1f}' for x in one)})" for one in columns)
        print("|", name, "|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
