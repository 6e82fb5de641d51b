"""A small deployment with a process for each party, each behind its own relay."""

import os
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from fededauth_agent.config import AgentConfig
from fededauth_authenticator.config import AuthenticatorConfig
from fededauth_broker import mosquitto
from fededauth_broker.address import BrokerAddress
from fededauth_broker.server import BrokerConfig
from fededauth_coordinator import history
from fededauth_coordinator.config import DefenceSettings, ReleaseSettings, RoundSettings
from fededauth_coordinator.ledger import Ledger
from fededauth_models.recipes import TrainingSettings
from fededauth_protocol.files import read_config, write_config
from fededauth_protocol.party import Party
from fededauth_simulation.layout import RunFolder
from fededauth_simulation.scenario import Population, RoleSettings, Scenario
from fededauth_simulation.sites import make_sites
from relay import Relay

PATIENCE = 180
TAG_SECONDS = 120
"""So that tags are renewed all through a run."""


class Consortium:
    """Both sites are in every round, so that any two runs accept the same updates."""

    def __init__(self, folder: Path, corpus: Path, rounds: int, cpu_share: float = 1) -> None:
        roles = RoleSettings(
            rounds=RoundSettings(count=rounds, cohort=2, quorum=2, deadline_seconds=40),
            training=TrainingSettings(input_size=32, max_images=16),
            defences=DefenceSettings(enabled=False),
            release=ReleaseSettings(views=1, min_accuracy=0),
        )
        scenario = Scenario(data=corpus, population=Population(agents=2), roles=roles)
        self.run, sites, port = RunFolder(folder), make_sites(scenario), mosquitto.free_port()
        self.run.enrol(sites, scenario)
        self.sites = [site.id for site in sites]
        names = ["authenticator", "coordinator", *self.sites]
        self.relays = {name: Relay(port, seed) for seed, name in enumerate(names)}
        to = {n: BrokerAddress(url=f"mqtt://127.0.0.1:{r.port}") for n, r in self.relays.items()}
        broker = BrokerConfig(state=folder / "broker", port=port)
        self._configs = {
            "broker": write_config(folder / "broker.toml", broker),
            "authenticator": self.run.authenticator_config(
                folder / "authenticator", scenario, to["authenticator"]
            ),
            "coordinator": self.run.coordinator_config(
                scenario, to["coordinator"], roles.rounds, 1
            ),
        }
        self._configs |= {one.id: self.run.agent_config(one, to[one.id], 1) for one in sites}
        self._change("authenticator", AuthenticatorConfig, tag_days=TAG_SECONDS / 86400)
        for site in self.sites:
            self._change(site, AgentConfig, cpu_share=cpu_share)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def _change(self, name: str, kind: type, **changes: object) -> None:
        file = self._configs[name]
        write_config(file, replace(read_config(file, kind), **changes))

    def __enter__(self) -> Self:
        for name in self._configs:
            (self.run.path / f"{name}.clock").write_bytes(bytes(8))
            self.start(name)
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self.processes.values()):
            mosquitto.stop(process)
        mosquitto.stop_orphan(self.run.path / "broker")
        for relay in self.relays.values():
            relay.close()

    def start(self, name: str) -> None:
        role, clock = "agent" if name in self.sites else name, self.run.path / f"{name}.clock"
        command = [sys.executable, Path(__file__).with_name("skewed.py"), clock, role, "run"]
        with (self.run.path / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [*command, "--config", self._configs[name]],
                stderr=log,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            )

    def set_clock(self, name: str, offset: float) -> None:
        with (self.run.path / f"{name}.clock").open("r+b") as file:
            file.write(struct.pack("d", offset))

    def rounds(self) -> int:
        return history.rounds_done(self.run.coordinator)

    def wait(self, condition: Callable[[], object], what: str) -> None:
        """Meanwhile, whenever a training has ended, another is asked for."""
        give_up, wished = time.monotonic() + PATIENCE, 0.0
        while not condition():
            if stopped := [name for name, one in self.processes.items() if one.poll() is not None]:
                raise AssertionError(f"{stopped[0]} stopped by itself")
            if time.monotonic() > give_up:
                raise AssertionError(f"{what} did not come in {PATIENCE} s")
            if time.monotonic() > wished + 1 and self.rounds():
                with closing(Ledger(Party(self.run.coordinator), owner=False)) as ledger:
                    ledger.wish_for_training()
                wished = time.monotonic()
            time.sleep(0.1)

    def wait_for_round(self, number: int) -> None:
        while (done := self.rounds()) < number:
            self.wait(lambda done=done: self.rounds() > done, f"round {done + 1}")
