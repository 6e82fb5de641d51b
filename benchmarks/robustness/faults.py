"""Harm a running federation again and again, then compare it with one that was left in peace.

A fault is survived if another round finishes with no help but restarting what was killed, and
every round, tag and log entry from before it is still there. At the end the audit logs must verify,
and every checkpoint and release must have the digest that it has in the undisturbed run.
"""

import argparse
import random
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from consortium import Consortium
from fededauth_coordinator.history import latest_release
from fededauth_protocol import auditing
from fededauth_protocol.audit import LOG_FILE
from fededauth_protocol.state import query
from fededauth_simulation.demo import generate_corpus

KILLS = ("kill coordinator", "kill authenticator", "kill agent", "kill broker", "kill mosquitto")
KINDS = (*KILLS, "cut", "drop", "repeat", "reorder", "slow", "skew")
CORPUS = {"train": 60, "golden": 400, "validation": 24, "test": 4}


def inflict(kind: str, group: Consortium, chance: random.Random) -> None:
    if kind == "kill mosquitto":
        broker = psutil.Process(group.processes["broker"].pid)
        group.wait(broker.children, "Mosquitto")
        broker.children()[0].kill()
    elif kind in KILLS:
        name = chance.choice(group.sites) if kind == "kill agent" else kind.removeprefix("kill ")
        log = group.run.path / f"{name}.log"
        ready = b"Ready to screen" if name == "authenticator" else b"is listening"
        starts = log.read_bytes().count(ready)
        group.processes[name].kill()
        group.processes[name].wait()
        group.start(name)
        if name in ("authenticator", "broker"):  # Rounds would go on for a while without these.
            group.wait(lambda: log.read_bytes().count(ready) > starts, f"the {name}")
    elif kind == "skew":
        name = chance.choice([*group.relays])
        group.set_clock(name, chance.choice((-1, 1)) * 10 ** chance.uniform(2, 7))
        time.sleep(2)
        if name not in group.sites:  # A site's clock stays wrong.
            group.set_clock(name, 0)
    else:
        relay = group.relays[chance.choice(["coordinator", *group.sites])]
        enough = relay.harmed + (1 if kind == "cut" else 8)
        relay.mode = kind
        group.wait(lambda: relay.harmed >= enough, "a message to harm")
        relay.mode = None


def records(group: Consortium) -> dict[str, list[object]]:
    """Each may only grow at its end."""
    coordinator, authenticator = group.run.coordinator, group.run.path / "authenticator"
    found = {
        "rounds": query(coordinator, "SELECT number, checkpoint FROM rounds ORDER BY 1"),
        "updates": query(coordinator, "SELECT round, site, delta FROM contributions ORDER BY 1, 2"),
        "releases": query(coordinator, "SELECT round, release FROM trainings ORDER BY 1"),
        "tags": query(authenticator, "SELECT serial, decision FROM decisions ORDER BY 1"),
    }
    for folder in (coordinator, authenticator):
        found[f"{folder.name}'s log"] = (folder / LOG_FILE).read_bytes().split(b"\n")[:-1]
    for site in group.sites:
        sql = "SELECT document FROM decisions ORDER BY id"
        found[f"tags of {site}"] = query(group.run.path / "sites" / site, sql)
    return found


def models(group: Consortium) -> list[tuple[int, str]]:
    released = auditing.verify(group.run.path).releases
    return [*records(group)["rounds"], *((one.round, one.model) for one in released)]


def run(folder: Path, corpus: Path, kinds: list[str], seed: int, rounds: int) -> dict[str, list]:
    """For each kind of fault, the seconds until the next round. Raises if anything is lost."""
    chance, seconds = random.Random(seed), defaultdict(list)
    with Consortium(folder / "harmed", corpus, rounds, cpu_share=0.5) as harmed:
        harmed.wait_for_round(1)
        for number, kind in enumerate(kinds, 1):
            time.sleep(chance.uniform(0, 0.5))
            before, started = records(harmed), time.monotonic()
            inflict(kind, harmed, chance)
            harmed.wait_for_round(harmed.rounds() + 1)
            for name, now in records(harmed).items():
                assert now[: len(before[name])] == before[name], f"{kind} lost {name}"
            seconds[kind].append(time.monotonic() - started)
            print(f"Survived fault {number}: {kind}, {seconds[kind][-1]:.1f} s", flush=True)
        harmed.wait(lambda: latest_release(harmed.run.coordinator), "a release")
    with Consortium(folder / "calm", corpus, rounds) as calm:
        calm.wait_for_round(harmed.rounds() + 1)
    ours, expected = models(harmed), set(models(calm))
    assert not [one for one in ours if one not in expected], "the faults changed a model"
    assert len(records(harmed)["updates"]) == 2 * harmed.rounds(), "an update is miscounted"
    for log in harmed.run.path.glob("*.log"):
        assert b"Traceback" not in log.read_bytes(), f"{log} has a traceback"
    print(f"{harmed.rounds()} rounds and {len(ours) - harmed.rounds() - 1} releases are the same.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    kinds = [KINDS[number % len(KINDS)] for number in range(options.faults)]
    random.Random(options.seed).shuffle(kinds)
    folder = Path(tempfile.mkdtemp(prefix="faults-"))
    print(f"Logs and states are in {folder}, which is kept if a fault is not survived.")
    generate_corpus(folder / "corpus", CORPUS, seed=7)
    seconds = run(folder, folder / "corpus", kinds, options.seed, rounds=60)
    print("\n| Fault | Survived | Seconds to the next round: median, most |\n|---|---|---|")
    for kind in filter(seconds.__contains__, KINDS):
        times = seconds[kind]
        print(f"| {kind} | {len(times)} | {statistics.median(times):.0f}, {max(times):.0f} |")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
