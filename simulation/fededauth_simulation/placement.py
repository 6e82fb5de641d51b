"""Where a simulation's agents run, and how they reach its broker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from fededauth_agent.ledger import is_decided
from fededauth_broker.address import BrokerAddress
from fededauth_broker.mosquitto import LOOPBACK
from fededauth_simulation.layout import RunFolder
from fededauth_simulation.processes import Processes
from fededauth_simulation.sites import Site
from fededauth_simulation.worker import LANES, Exit

POOL = 2
"""Processes for the agents."""


@dataclass(frozen=True)
class Network:
    """What changes no result, and so may differ when a run is resumed."""

    broker: BrokerAddress | None = None
    """One to use, and not spawn."""
    tls: bool = False
    ray: str | None = None


class Placement(Protocol):
    host: str
    """This machine's address, as the agents can reach it."""

    def start(self, sites: list[Site], broker: BrokerAddress) -> None: ...

    def are_decided(self) -> bool:
        """Whether every agent has had its verdict."""

    def check(self) -> None:
        """Raises if any agents have stopped."""

    def stop(self) -> list[Exit]:
        """The sites' states are then in the run folder. Gives the costs of other machines."""


class ThisMachine:
    host = LOOPBACK

    def __init__(self, run: RunFolder, processes: Processes, threads: int) -> None:
        self._run, self._processes = run, processes
        # With more threads than cores, oneDNN's spin for each other: up to four times the CPU.
        self._threads = max(1, threads // (POOL * LANES))
        self._states: list[Path] = []

    def start(self, sites: list[Site], broker: BrokerAddress) -> None:
        self._states = [self._run.site(site) for site in sites]
        for number, share in enumerate(shares(sites, POOL), 1):
            configs = [self._run.agent_config(site, broker, self._threads) for site in share]
            self._processes.start(f"agents-{number}", "agents", configs)

    def are_decided(self) -> bool:
        return all(map(is_decided, self._states))

    def check(self) -> None:
        """`processes` sees to that."""

    def stop(self) -> list[Exit]:
        return []  # They end with `processes`.


def shares(sites: list[Site], count: int) -> list[list[Site]]:
    """With about as many images in each."""
    by_size = sorted(sites, key=lambda site: len(site.images))
    return [by_size[first::count] for first in range(min(count, len(sites)))]
