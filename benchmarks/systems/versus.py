"""Ours beside Flower's current release, written into docs/benchmarks.md. Run it by `make bench`.

Its parts, for --only, are rounds, rules and race. Each measures both sides, and a part that is left
out keeps its table. The race needs the corpus; the others draw their own chips.
"""

import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import flower_rounds
import our_rounds
import plain
from cells import Cells, markdown
from fededauth_models.classifier import starting_weights
from fededauth_models.recipes import TrainingSettings
from fededauth_simulation.demo import generate_corpus
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.sites import make_sites
from flower_rounds import ENVIRONMENT, HERE, PROGRAMS
from meters import Group

PAGE = HERE.parent.parent / "docs/benchmarks.md"
SITES, UPDATES = 10, 50
Rows = list[list[object]]


def row(what: str, ours: float, theirs: float, target: int | None = None) -> list[object]:
    figures = (f"{one:,.0f}" if one >= 100 else f"{one:.3g}" for one in (ours, theirs))
    verdict = f"{target}, {'met' if theirs / ours >= target else '**missed**'}" if target else ""
    return [what, *figures, f"{theirs / ours:.1f}", verdict]


def rounds(_: Cells, work: Path) -> Rows:
    chips = work / "chips"
    generate_corpus(chips, {"train": 24 * SITES, "validation": 40}, seed=0)
    full = our_rounds.measure(work / "full", chips, SITES, 4, our_rounds.FULL)
    default = our_rounds.measure(work / "default", chips, SITES, 15, TrainingSettings())
    idle = our_rounds.idle_agent(work / "idle", chips)
    model = starting_weights(our_rounds.FULL, 64)[1]
    theirs, trying, their_idle = flower_rounds.measure(work / "flower", model, SITES, 3)
    return [
        row("CPU seconds a participation, same float32 payload", full.cpu_s, theirs.cpu_s, 20),
        row("CPU seconds a participation, defaults", default.cpu_s, theirs.cpu_s),
        row("MB a participation, same payload", full.megabytes, theirs.megabytes),
        row("MB a participation, defaults", default.megabytes, theirs.megabytes, 10),
        row("Server's peak MB, same payload", full.server_mb, theirs.server_mb),
        row("Server's peak MB, defaults", default.server_mb, theirs.server_mb, 3),
        row("The same, if Flower's also tries each model in torch", default.server_mb, trying, 3),
        row("MB of an agent between trainings", idle, their_idle, 2),
    ]


def rules(_: Cells, work: Path) -> Rows:
    model, random, rows = starting_weights(our_rounds.FULL, 64)[1], np.random.default_rng(0), []
    for number, size in enumerate(random.uniform(1, 2, UPDATES).tolist()):
        update = {
            n: size * (random.random(one.shape, np.float32) - 0.5) for n, one in model.items()
        }
        save_file(update, work / f"update-{number:02d}")
    for rule in ("trimmed-mean", "median", "krum"):
        figures = []
        for side, python in (("ours", sys.executable), ("flower", PROGRAMS / "python")):
            command = [python, HERE / "rules.py", side, rule, work]
            figures.append(json.loads(subprocess.check_output(command, env=ENVIRONMENT)))
        ours, theirs = load_file(work / "ours"), load_file(work / "flower")
        for name in model:
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6, err_msg=rule)
        (seconds, megabytes) = zip(*figures, strict=True)
        rows += [row(f"`{rule}`: seconds", *seconds, 5), row(f"`{rule}`: peak MB", *megabytes, 4)]
    return rows


def race(cells: Cells, work: Path) -> Rows:
    cells.work = work
    ours = cells.shortest_to(plain.GOAL, timed=True)
    for number, site in enumerate(make_sites(Scenario(data=cells.corpus))):
        np.savez(work / f"site-{number}", pixels=site.images.pixels, labels=site.images.labels)
    np.savez(work / "test", pixels=cells.test.pixels, labels=cells.test.labels)
    (file := work / "accuracies").touch()

    def accuracies() -> list[float]:
        return [*map(float, file.read_text().split())]

    with Group(work / "logs", ENVIRONMENT) as group:
        started, limit = time.monotonic(), plain.RATIO * ours.cost.wall_s
        group.start("flower", PROGRAMS / "python", HERE / "flower_race.py", work)
        group.wait(
            lambda: max([0, *accuracies()]) >= plain.GOAL or time.monotonic() > started + limit
        )
        seconds, theirs = time.monotonic() - started, accuracies()
    assert ours.test
    what = (
        f"Seconds: ours reaches {ours.test.accuracy:.1%} in {ours.rounds} rounds; Flower is "
        f"stopped after {len(theirs)}, at best {max([0, *theirs]):.1%}"
    )
    return [row(what, ours.cost.wall_s, seconds, plain.RATIO)]


def main() -> None:
    cells, parts = Cells("versus", __doc__), {part.__name__: part for part in (rounds, rules, race)}
    home, names = cells.work.absolute(), cells.only or [*parts]
    if "race" in names and not (cells.corpus / "train").is_dir():
        print(f"{cells.corpus} holds no corpus, so there is no race. Try: make bench CORPUS=FOLDER")
        names.remove("race")
    code = "import flwr; print(flwr.__version__, end='')"
    version = subprocess.check_output([PROGRAMS / "python", "-c", code], text=True)
    for name in names:
        shutil.rmtree(home / name, ignore_errors=True)
        (home / name).mkdir()
        header = ["", "Ours", f"Flower {version}", "Times less", "Target"]
        print(table := markdown(header, parts[name](cells, home / name)), flush=True)
        before, mark, rest = PAGE.read_text("utf-8").partition(f"<!-- make bench: {name} -->\n")
        PAGE.write_text(before + mark + table + re.sub(r"\A(\|.*\n)*", "", rest), "utf-8")
        shutil.rmtree(home / name)


if __name__ == "__main__":
    main()
