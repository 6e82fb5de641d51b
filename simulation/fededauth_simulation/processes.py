"""Start, watch and stop a simulation's processes."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from fededauth_agent.annex import ENVIRONMENT
from fededauth_protocol.errors import FedEDAuthError
from fededauth_simulation.worker import Exit

log = logging.getLogger(__name__)

_MOST_RESTARTS = 5
_STOP_SECONDS = 10
_POLL_SECONDS = 0.25


@dataclass
class Worker:
    name: str
    process: subprocess.Popen[bytes]
    log: Path
    may_end: bool
    restarts: int = 0
    result: Exit | None = None

    @property
    def finished(self) -> bool:
        """By itself, and not by being killed."""
        return self.ended() is not None and self.process.returncode == 0

    def ended(self) -> Exit | None:
        if self.result is None and self.process.poll() is not None:
            assert self.process.stdout
            with self.process.stdout as output:
                last_line = output.read().rpartition(b"\n")[2]
            if self.process.returncode == 0 and last_line:
                self.result = msgspec.json.decode(last_line, type=Exit)
            else:
                self.result = Exit(f"it ended with status {self.process.returncode}")
        return self.result


class Processes:
    def __init__(self, logs: Path, threads: int) -> None:
        logs.mkdir(exist_ok=True)
        self._logs = logs
        self._environment = (
            os.environ
            | ENVIRONMENT
            | {
                "OMP_NUM_THREADS": str(threads),
                "OPENBLAS_NUM_THREADS": str(threads),
                # Processes share cores, so a waiting thread must not spin.
                "OMP_WAIT_POLICY": "PASSIVE",
                "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            }
        )
        self.workers: list[Worker] = []

    def start(self, name: str, role: str, configs: list[Path], *, may_end: bool = False) -> Worker:
        its_log = self._logs / f"{name}.log"
        command = [sys.executable, "-P", "-m", "fededauth_simulation.worker", role, *configs]
        self.workers.append(Worker(name, self._spawn(command, its_log), its_log, may_end))
        return self.workers[-1]

    def _spawn(self, command: Any, its_log: Path) -> subprocess.Popen[bytes]:
        with its_log.open("ab") as errors:
            return subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=self._environment,
                # Ctrl-C reaches only the simulation, which stops these.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )

    def _revive(self, worker: Worker) -> None:
        """One that was killed goes on from its state, as it would under systemd."""
        if (worker.process.poll() or 0) < 0 and worker.restarts < _MOST_RESTARTS:
            log.warning("The %s process was killed, and is started again", worker.name)
            _stop([worker])
            worker.process = self._spawn(worker.process.args, worker.log)
            worker.restarts, worker.result = worker.restarts + 1, None

    def stop(self, worker: Worker) -> None:
        _stop([worker])
        self.workers.remove(worker)

    def check(self) -> None:
        """Raises if a process has stopped that should not have."""
        for worker in self.workers:
            self._revive(worker)
            if (result := worker.ended()) and (result.failed or not worker.may_end):
                error = FedEDAuthError(
                    f"The {worker.name} process stopped: {result.error or 'it was told to'}\n"
                    f"Its log is {worker.log}."
                )
                error.exit_code = result.exit_code
                raise error

    def watch(self, progress: Callable[[], int], total: int, patience: float) -> None:
        """Until `progress` reaches `total`. Fails if it stands still, or if a process stops."""
        best, since = -1, time.monotonic()
        while True:
            self.check()
            if (done := progress()) >= total:
                return
            if done > best:
                best, since = done, time.monotonic()
            if time.monotonic() - since > patience:
                raise FedEDAuthError(f"No progress for {patience:.0f} s. See {self._logs}.")
            time.sleep(_POLL_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _stop(self.workers)


def _stop(workers: list[Worker]) -> None:
    for worker in reversed(workers):
        assert worker.process.stdin
        worker.process.stdin.close()
    for worker in workers:
        try:
            worker.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            worker.process.kill()
            worker.process.wait()
        worker.ended()
