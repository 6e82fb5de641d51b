"""Some of a simulation's agents, on another machine. Their folders come and go as archives."""

import io
import os
import shutil
import socket
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from fededauth_agent.ledger import is_decided
from fededauth_broker.address import BrokerAddress
from fededauth_protocol.errors import require_extra
from fededauth_protocol.state import DATABASE_FILE
from fededauth_simulation.layout import CACHE, write_agent_config
from fededauth_simulation.processes import Processes
from fededauth_simulation.worker import Exit


class Outpost:
    def __init__(self) -> None:
        require_extra("train", "An agent")
        self._folder = Path(tempfile.mkdtemp(prefix="fededauth-"))
        self._images: dict[Path, Path] = {}

    def describe(self) -> tuple[str, str]:
        """Its version of FedEDAuth, and where it is."""
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES")
        return version("fededauth"), socket.gethostname() + (f", GPU {gpu}" if gpu else "")

    def take(self, site: str, state: bytes, own_images: bytes | None) -> None:
        folder = self._state(site)
        extract(state, folder)
        self._images[folder] = self._folder / "images" / site if own_images else folder / "images"
        if own_images:
            extract(own_images, self._images[folder])

    def start(self, broker: BrokerAddress, threads: int) -> None:
        (cache := self._folder / CACHE).mkdir()
        configs = [write_agent_config(*one, cache, broker, threads) for one in self._images.items()]
        self._processes = Processes(self._folder / "logs", threads)
        self._worker = self._processes.start("agents", "agents", configs)

    def are_decided(self) -> bool:
        return all(map(is_decided, self._images))

    def check(self) -> None:
        self._processes.check()

    def stop(self) -> tuple[Exit | None, bytes, bytes]:
        """Also its log and its cache."""
        self._processes.stop(self._worker)
        return self._worker.result, self._worker.log.read_bytes(), archive(self._folder / CACHE)

    def give(self, site: str) -> bytes:
        """The site's state, less what came with it and names this machine's paths."""
        (self._state(site) / "agent.toml").unlink()
        shutil.rmtree(self._state(site) / "images", ignore_errors=True)
        return archive(self._state(site))

    def clear(self) -> None:
        shutil.rmtree(self._folder)

    def _state(self, site: str) -> Path:
        return self._folder / "sites" / site


def archive(folder: Path) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as packed:
        packed.add(folder, ".")
    return buffer.getvalue()


def extract(data: bytes, folder: Path) -> None:
    for journal in folder.glob(f"{DATABASE_FILE}-*"):  # It belongs to the database that goes.
        journal.unlink()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tarfile.open(fileobj=io.BytesIO(data)) as packed:
        packed.extractall(folder, filter="data")
