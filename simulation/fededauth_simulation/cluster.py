"""A simulation's agents on a Ray cluster. Its machines need not share any file system."""

import logging
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from fededauth_broker.address import BrokerAddress, is_loopback
from fededauth_broker.mosquitto import LOOPBACK
from fededauth_protocol.errors import FedEDAuthError, InputError, SetupError
from fededauth_simulation.layout import CACHE, RunFolder
from fededauth_simulation.outpost import Outpost, archive, extract
from fededauth_simulation.placement import shares
from fededauth_simulation.sites import Site
from fededauth_simulation.worker import Exit

log = logging.getLogger(__name__)

CORES_EACH = 4
"""More threads hardly speed up a batch of 16."""
_START_SECONDS = 180


@dataclass(frozen=True)
class Plan:
    processes: int
    cores: int
    gpus: int
    """For each process."""


def plan(nodes: Sequence[Mapping[str, float]], free: Mapping[str, float]) -> Plan:
    """A process for each free GPU, or with none for every few cores.

    Beside GPUs, other machines stay unused: a round would wait for their sites.
    """
    if gpus := int(free.get("GPU", 0)):
        each = min(node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU"))
        return Plan(gpus, int(min(CORES_EACH, each, free.get("CPU", 0) // gpus)), 1)
    if not (total := int(free.get("CPU", 0))):
        raise SetupError("The Ray cluster has no free CPU or GPU.")
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU")]
    cores = min(CORES_EACH, total, *sizes)
    return Plan(min(total // cores, sum(size // cores for size in sizes)), cores, 0)


class Cluster:
    def __init__(self, address: str, run: RunFolder) -> None:
        self._run = run
        self._outposts: list[tuple[Any, list[Site]]] = []
        self._own_connection = not ray.is_initialized()
        try:
            ray.init(
                address, ignore_reinit_error=True, logging_level=logging.ERROR, log_to_driver=False
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"Cannot join a Ray cluster at {address!r}: {error}") from error
        self._nodes = [node for node in ray.nodes() if node["Alive"]]
        self.host = _own_address_towards([node["NodeManagerAddress"] for node in self._nodes])

    def start(self, sites: list[Site], broker: BrokerAddress) -> None:
        if is_loopback(broker.host) and not is_loopback(self.host):
            raise InputError(f"The cluster's other machines cannot reach a broker at {broker}.")
        shape = plan([node["Resources"] for node in self._nodes], ray.available_resources())
        kind: Any = ray.remote(Outpost)
        placed = kind.options(
            num_cpus=shape.cores, num_gpus=shape.gpus, scheduling_strategy="SPREAD"
        )
        outposts = [(placed.remote(), share) for share in shares(sites, shape.processes)]
        try:
            asked = [outpost.describe.remote() for outpost, _ in outposts]
            found = ray.get(asked, timeout=_START_SECONDS)
        except GetTimeoutError:
            raise SetupError(f"The Ray cluster found no room for {shape} in time.") from None
        except RayError as error:
            raise SetupError(
                f'Each Ray node needs FedEDAuth with its "train" extra. {error}'
            ) from None
        for (_, share), (theirs, place) in zip(outposts, found, strict=True):
            if theirs != version("fededauth"):
                raise SetupError(f"{place} has FedEDAuth {theirs}, not {version('fededauth')}.")
            log.info("%d agents run on %s", len(share), place)
        with _failures():
            for outpost, share in outposts:
                for site in share:  # One at a time, so that memory does not grow with their number.
                    self._run.agent_config(site, broker, 0)  # For commands on the site, later.
                    folders = archive(self._run.site(site)), site.folder and archive(site.folder)
                    ray.get(outpost.take.remote(site.id, *folders))
                ray.get(outpost.start.remote(broker, max(1, shape.cores)))
                self._outposts.append((outpost, share))

    def are_decided(self) -> bool:
        with _failures():
            return all(ray.get([outpost.are_decided.remote() for outpost, _ in self._outposts]))

    def check(self) -> None:
        with _failures():
            ray.get([outpost.check.remote() for outpost, _ in self._outposts])

    def stop(self) -> list[Exit]:
        exits, run = [], self._run
        for number, (outpost, share) in enumerate(self._outposts, 1):
            with suppress(RayError):  # On a resumed run, sites of a lost node are screened again.
                result, its_log, cache = ray.get(outpost.stop.remote())
                exits += [result] if result else []
                with (run.path / "logs" / f"agents-{number}.log").open("ab") as file:
                    file.write(its_log)
                extract(cache, run.path / CACHE)
                for site in share:
                    extract(ray.get(outpost.give.remote(site.id)), run.site(site))
                ray.get(outpost.clear.remote())
            ray.kill(outpost)
        if self._own_connection:
            ray.shutdown()
        return exits


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        raise FedEDAuthError(
            f"Agents on the Ray cluster failed: {cause}\nThe same command again resumes the run."
        ) from error


def require_reachable(address: str) -> None:
    """Ray itself keeps trying for many minutes. And given "local", it would start a cluster."""
    if address != "auto":
        host, _, port = address.removeprefix("ray://").rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), 10).close()
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(
                f"No Ray cluster answers at {address!r}: {error}. Give HOST:PORT, "
                "ray://HOST:PORT or auto."
            ) from error


def _own_address_towards(nodes: list[str]) -> str:
    if (node := next((one for one in nodes if not is_loopback(one)), None)) is None:
        return LOOPBACK
    family, kind, _, _, target = socket.getaddrinfo(node, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # It only picks a route, and sends nothing.
        return str(probe.getsockname()[0])
