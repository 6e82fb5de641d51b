"""What the training benchmarks share. A cell is one `fededauth simulate`, so it resumes."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import stats

from fededauth_models.detector import THRESHOLD, Detector
from fededauth_models.folders import ImageSet, read_folder
from fededauth_protocol.files import read_json
from fededauth_protocol.release import read_release
from fededauth_protocol.subject import Subject
from fededauth_protocol.trust import TRUST_FILE, Trust
from fededauth_simulation.summary import Summary

HERE = Path(__file__).parent
BARE = ["--no-screening", "--no-alone"]


class Cells:
    """Reads the command line."""

    def __init__(self, name: str, description: str | None) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("corpus", type=Path)
        parser.add_argument("--work", type=Path, default=Path("runs/training"))
        parser.add_argument("--only", nargs="+", help="The cells to run. Finished ones are shown.")
        options = parser.parse_args()
        self.corpus: Path = options.corpus
        self.work: Path = options.work / name
        self.only: list[str] | None = options.only
        self.work.mkdir(parents=True, exist_ok=True)

    @cached_property
    def test(self) -> ImageSet:
        return read_folder(self.corpus / "test", Subject())

    def run(self, cells: dict[str, list[str]], *, timed: bool) -> dict[str, Summary]:
        """Timed cells have the machine to themselves. Others get a core each."""
        environment = os.environ if timed else os.environ | {"OMP_NUM_THREADS": "1"}

        def simulate(name: str) -> None:
            command = [sys.executable, "-m", "fededauth", "simulate", "--data", self.corpus]
            command += ["--out", self.work / name, *cells[name]]
            subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)

        with ThreadPoolExecutor(1 if timed else os.process_cpu_count()) as pool:
            list(pool.map(simulate, [name for name in self.only or cells if name in cells]))
        files = {name: self.work / name / "summary.json" for name in cells}
        return {name: read_json(file, Summary) for name, file in files.items() if file.exists()}

    def shortest_to(self, accuracy: float, *, timed: bool) -> Summary:
        """The first of ever longer runs, without screening or defences, that reaches it."""
        for rounds in (8, 10, 12, 17, 24):
            name, self.only = f"ours-{rounds}", None
            options = [*BARE, "--no-defences", "--rounds", str(rounds)]
            run = self.run({name: options}, timed=timed)[name]
            if run.test and run.test.accuracy >= accuracy:
                return run
        raise SystemExit(f"No run reached {accuracy:.0%}.")

    def model(self, name: str) -> Detector:
        trust = read_json(self.work / name / TRUST_FILE, Trust)
        return Detector.of(*read_release(self.work / name / "release", trust)[1:])

    def right(self, name: str) -> np.ndarray:
        """Which test images the cell's release judges correctly."""
        file = self.work / f"{name}.npy"
        if not file.exists():
            np.save(file, self.model(name)(self.test.pixels).scores)
        return (np.load(file) >= THRESHOLD) == self.test.labels


def paired(ours: np.ndarray, theirs: np.ndarray) -> str:
    """The mean difference over the same images, in points, with its 95% interval."""
    differences = 100 * (ours.astype(float) - theirs)
    return f"{differences.mean():+.1f} ± {1.96 * stats.sem(differences):.1f}"


def markdown(header: list[str], rows: list[list[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def table(header: list[str], rows: list[list[object]]) -> None:
    print("\n" + markdown(header, rows), end="")
