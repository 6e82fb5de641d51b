"""Start, watch and stop a simulation's processes."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from fededauth_protocol.errors import FedEDAuthError
from fededauth_simulation.worker import Exit

_STOP_SECONDS = 10
_POLL_SECONDS = 0.25


@dataclass
class Worker:
    name: str
    process: subprocess.Popen[bytes]
    log: Path
    may_end: bool
    result: Exit | None = None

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
        self._environment = os.environ | {
            "OMP_NUM_THREADS": str(threads),
            "OPENBLAS_NUM_THREADS": str(threads),
            # Processes share cores, so a waiting thread must not spin.
            "OMP_WAIT_POLICY": "PASSIVE",
            # glibc would hand back, and fault in again, a step's activations after every step.
            "MALLOC_MMAP_THRESHOLD_": str(64 << 20),
            "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
            "MALLOC_ARENA_MAX": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        self.workers: list[Worker] = []

    def start(self, name: str, role: str, configs: list[Path], *, may_end: bool = False) -> Worker:
        log = self._logs / f"{name}.log"
        with log.open("ab") as errors:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fededauth_simulation.worker", role, *configs],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=self._environment,
                start_new_session=True,  # Ctrl-C reaches only the simulation, which stops these.
            )
        self.workers.append(Worker(name, process, log, may_end))
        return self.workers[-1]

    def stop(self, worker: Worker) -> None:
        _stop([worker])
        self.workers.remove(worker)

    def watch(
        self,
        progress: Callable[[], int],
        total: int,
        patience: float,
    ) -> None:
        """Until `progress` reaches `total`. Fails if it stands still, or if a process stops."""
        best, since = -1, time.monotonic()
        while True:
            for worker in self.workers:
                if (result := worker.ended()) and (result.failed or not worker.may_end):
                    error = FedEDAuthError(
                        f"The {worker.name} process stopped: {result.error or 'it was told to'}\n"
                        f"Its log is {worker.log}."
                    )
                    error.exit_code = result.exit_code
                    raise error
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
