"""1,000 sites beside 10, on generated chips, through one Mosquitto with mutual TLS.

`simulate` enrols and screens them, and really trains for a few rounds. Then the same parties run
one round with every tagged site in the cohort and a synthetic update, and a release for all.
It exits 1 if anything is lost. Linux only.
"""

import argparse
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
from msgspec.structs import replace

from cells import table
from fededauth_agent.ledger import received_releases
from fededauth_coordinator import history
from fededauth_coordinator.config import CoordinatorConfig
from fededauth_coordinator.ledger import Ledger
from fededauth_protocol.auditing import verify
from fededauth_protocol.files import read_config, read_json, write_config
from fededauth_protocol.party import Party
from fededauth_protocol.state import query
from fededauth_protocol.tensors import unpack
from fededauth_simulation.demo import OTHER_IMAGES, generate_corpus
from fededauth_simulation.summary import Summary
from meters import Group, cpu_seconds, high_water, tree
from our_rounds import FEDEDAUTH, HERE
from synthetic import bias_of

IMAGES_EACH, ROUNDS, IDLE_SECONDS = 22, 4, 20
SETTINGS = """
[rounds]\ndeadline_seconds = 900
[training]\ninput_size = 64
[defences]\nunlearning_cycles = 0
[release]\nmin_accuracy = 0
"""


class Watch:
    """Each role's peak memory and latest CPU time, also after it has ended."""

    def __init__(self, group: Group) -> None:
        self._group, self._next = group, 0.0
        self.peak: dict[str, float] = defaultdict(float)
        self.cpu: dict[str, dict[int, float]] = defaultdict(dict)

    def __call__(self) -> None:
        if time.monotonic() < self._next:
            return
        self._next = time.monotonic() + 0.5
        for process in (one for root in self._group.processes.values() for one in tree(root)):
            with suppress(psutil.Error, OSError, IndexError):
                words = {*process.cmdline()[:5], process.name()}
                for role in words & {"mosquitto", "authenticator", "coordinator"}:
                    self.peak[role] = max(self.peak[role], high_water(process.pid))
                    self.cpu[role][process.pid] = sum(process.cpu_times()[:2])


def simulate(work: Path, sites: int, authenticators: int) -> dict[str, float]:
    generate_corpus(work / "chips", {"train": IMAGES_EACH * sites, **OTHER_IMAGES}, seed=0)
    (work / "settings.toml").write_text(SETTINGS)
    options = ("--data", work / "chips", "--out", work / "run", "--config", work / "settings.toml")
    sizes = ("--agents", sites, "--authenticators", authenticators, "--rounds", ROUNDS)
    with Group(work / "logs") as group:
        run = group.start(
            "simulate", *FEDEDAUTH, "simulate", *options, *sizes, "--tls", "--no-alone"
        )
        group.wait(lambda: run.poll() == 0, watch := Watch(group))
    summary = read_json(work / "run/summary.json", Summary)
    return {
        "Sites with a verdict": len(summary.sites),
        "Sites with a tag": sum(site.verdict == "verified" for site in summary.sites),
        "`simulate`: seconds": summary.cost.wall_s,
        "`simulate`: authenticators' CPU seconds": sum(watch.cpu["authenticator"].values()),
        "`simulate`: an authenticator's peak MB": watch.peak["authenticator"],
        "`simulate`: coordinator's peak MB": watch.peak["coordinator"],
        "`simulate`: Mosquitto's peak MB": watch.peak["mosquitto"],
    }


def head_bias(state: Path) -> float:
    with closing(Ledger(Party(state), owner=False)) as ledger:
        return float(unpack(ledger.blobs.get(ledger.position().checkpoint))["fc.bias"][0])


def all_at_once(work: Path) -> dict[str, float]:
    run, state = work / "run", work / "run/coordinator"
    summary, figures = read_json(run / "summary.json", Summary), {}
    tagged = [run / "sites" / site.id for site in summary.sites if site.verdict == "verified"]
    config = read_config(state / "coordinator.toml", CoordinatorConfig)
    rounds = replace(config.rounds, count=1, cohort=len(tagged), quorum=len(tagged))
    write_config(state / "all.toml", replace(config, rounds=rounds))
    before = head_bias(state)
    with Group(work / "logs") as group:
        group.start("broker", *FEDEDAUTH, "broker", "run", "--config", run / "broker/broker.toml")
        group.start("coordinator", *FEDEDAUTH, "coordinator", "run", "--config", state / "all.toml")
        for pool in range(2):
            configs = [site / "agent.toml" for site in tagged[pool::2]]
            group.start(f"agents-{pool}", sys.executable, HERE / "synthetic.py", *configs)
        watch, since = Watch(group), time.time()

        def stage(name: str, condition: Callable[[], bool]) -> None:
            roles = [group.processes[role] for role in ("coordinator", "broker")]
            start = np.array([time.monotonic(), *map(cpu_seconds, roles)])
            group.wait(condition, watch)
            spent = np.array([time.monotonic(), *map(cpu_seconds, roles)]) - start
            units = ("seconds", "coordinator's CPU seconds", "broker's CPU seconds")
            figures.update(zip((f"{name}: {unit}" for unit in units), spent, strict=True))

        sql = "SELECT 1 FROM contacts WHERE time > ?"
        group.wait(lambda: len(query(state, sql, since)) == len(tagged), watch)
        end = time.monotonic() + IDLE_SECONDS
        stage("Waiting", lambda: time.monotonic() > end)
        with closing(Ledger(Party(state), owner=False)) as ledger:
            ledger.wish_for_training()
        stage("The round", lambda: history.rounds_done(state) > ROUNDS)
        figures["The round: coordinator's peak MB"] = high_water(group.processes["coordinator"].pid)
        lacking = list(tagged)

        def delivered() -> bool:
            assert not query(state, "SELECT 1 FROM trainings WHERE failure NOT NULL"), "no release"
            while lacking and len(received_releases(lacking[-1])) == 2:
                lacking.pop()
            return not lacking

        stage("The release", delivered)
    earlier = {site.id: site.rounds_contributed for site in summary.sites}
    counted = [site for site, n in history.rounds_by_site(state).items() if n > earlier[site]]
    assert len(counted) == len(tagged), "updates were lost"
    assert verify(run).releases[-1].updates == sum(earlier.values()) + len(tagged)
    biases = [bias_of(site) for site in counted]
    assert min(biases) < head_bias(state) - before < max(biases), "the aggregate is wrong"
    return figures | {
        "Updates counted in the round": len(counted),
        "Round and release: coordinator's peak MB": watch.peak["coordinator"],
        "Round and release: Mosquitto's peak MB": watch.peak["mosquitto"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--authenticators", type=int, default=1)
    parser.add_argument("--work", type=Path, default=Path("runs/scale"))
    options, columns = parser.parse_args(), []
    for sites in options.sites:
        work = options.work.absolute() / str(sites)
        shutil.rmtree(work / "run", ignore_errors=True)
        columns.append(simulate(work, sites, options.authenticators) | all_at_once(work))
    rows = [[name, *(f"{column[name]:,.4g}" for column in columns)] for name in columns[0]]
    table(["Sites", *options.sites], rows)


if __name__ == "__main__":
    main()
