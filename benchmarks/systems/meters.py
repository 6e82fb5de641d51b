"""Run processes, and measure them from outside."""

import asyncio
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fededauth_broker.mosquitto import stop

PATIENCE = 1500
MB = 1e6


def tree(root: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [root, *root.children(recursive=True)]
    return []


def _total(roots: Sequence[psutil.Process], measure: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in (process for root in roots for process in tree(root)):
        with suppress(psutil.Error):
            total += measure(process)
    return total


def cpu_seconds(*roots: psutil.Process) -> float:
    """With that of their descendants, living or ended."""
    return _total(roots, lambda process: sum(process.cpu_times()[:4]))


def memory(*roots: psutil.Process) -> float:
    """Summed RSS, in MB."""
    return _total(roots, lambda process: process.memory_info().rss / MB)


def high_water(pid: int) -> float:
    """The most RSS that one process has had, in MB. Linux only."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / MB


class Group(ExitStack):
    """Processes that end with it."""

    def __init__(self, logs: Path, environment: Mapping[str, str] | None = None) -> None:
        super().__init__()
        logs.mkdir(parents=True, exist_ok=True)
        self._logs, self._environment = logs, environment
        self.processes: dict[str, psutil.Process] = {}
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, *command: object) -> subprocess.Popen[bytes]:
        log, words = (
            self.enter_context((self._logs / f"{name}.log").open("wb")),
            [*map(str, command)],
        )
        return self.adopt(
            name, subprocess.Popen(words, stdout=log, stderr=log, env=self._environment)
        )

    def adopt(self, name: str, child: subprocess.Popen[bytes]) -> subprocess.Popen[bytes]:
        self._children[name], self.processes[name] = child, psutil.Process(child.pid)
        self.callback(_end, child, self.processes[name])
        return child

    def wait(self, condition: Callable[[], object], meanwhile: Callable[[], object] = list) -> None:
        give_up = time.monotonic() + PATIENCE
        while not condition():
            for name, process in self._children.items():
                if process.poll():
                    raise SystemExit(f"{name} failed. See {self._logs}.")
            if time.monotonic() > give_up:
                raise SystemExit(f"No progress. See {self._logs}.")
            meanwhile()
            time.sleep(0.1)


def _end(child: subprocess.Popen[bytes], root: psutil.Process) -> None:
    processes = tree(root)
    stop(child)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


class Turnstile:
    """A TCP relay on loopback that counts bytes, both ways. Its own CPU is charged to nobody."""

    def __init__(self, port: int) -> None:
        self.passed, self._target = 0, port
        loop = asyncio.new_event_loop()
        listening = asyncio.start_server(self._connect, "127.0.0.1", 0, limit=1 << 20)
        self.port: int = loop.run_until_complete(listening).sockets[0].getsockname()[1]
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            back, forth = await asyncio.open_connection("127.0.0.1", self._target, limit=1 << 20)
            await asyncio.gather(self._pass(reader, forth), self._pass(back, writer))
        writer.close()

    async def _pass(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                self.passed += len(data)
                writer.write(data)
                await writer.drain()
        writer.close()


@dataclass(frozen=True)
class Overhead:
    cpu_s: float
    megabytes: float
    """Both for one participation."""
    server_mb: float
    """At its peak."""


def overhead(
    group: Group,
    server: Sequence[psutil.Process],
    turnstile: Turnstile,
    participations: Callable[[], int],
    span: tuple[int, int],
) -> Overhead:
    """Between two counts of participations. Those before the first are the warm-up."""
    readings, peaks = [], [0.0]
    for count in span:
        group.wait(
            lambda count=count: participations() >= count, lambda: peaks.append(memory(*server))
        )
        readings.append(
            (cpu_seconds(*group.processes.values()), turnstile.passed / MB, participations())
        )
    seconds, megabytes, count = (last - first for first, last in zip(*readings, strict=True))
    return Overhead(seconds / count, megabytes / count, max(peaks))
