"""A child process for an agent's jobs, since torch's memory only comes back when a process ends.

It ends when its standard input closes, so it cannot outlive the agent.
"""

import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from fededauth_agent.config import AgentConfig
from fededauth_agent.jobs import Job, Tools
from fededauth_protocol.errors import FedEDAuthError, PeerError, explain
from fededauth_protocol.logs import start_logging

log = logging.getLogger("fededauth_agent.annex")

ENVIRONMENT = {
    # glibc would hand back, and fault in again, a step's activations after every step.
    "MALLOC_MMAP_THRESHOLD_": str(64 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    "MALLOC_ARENA_MAX": "1",
}
_LENGTH_BYTES = 8


class _Reply(msgspec.Struct):
    result: bytes = b""
    error: str | None = None
    peers_fault: bool = False


class Annex:
    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, config.monitoring.log_format],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=ENVIRONMENT | os.environ,
            # Ctrl-C reaches only the agent.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def do(self, job: Job) -> bytes:
        """Blocks until the job is done, or the process is stopped."""
        config, process = self._config, self._process
        assert process.stdin
        assert process.stdout
        try:
            _send(process.stdin, ((config.cache_folder, config.threads, config.cpu_share), job))
            reply = _receive(process.stdout, _Reply)
        except OSError, EOFError:
            status = process.wait()
            raise FedEDAuthError(
                f"Its working process ended with status {status}. It may have run out of memory."
            ) from None
        if reply.error is not None:
            raise (PeerError if reply.peers_fault else FedEDAuthError)(reply.error)
        result: bytes = reply.result
        return result

    def stop(self) -> None:
        """From any thread."""
        self._process.kill()

    def close(self) -> None:
        self.stop()
        with suppress(OSError):
            self._process.communicate()


def _send(pipe: IO[bytes], message: object) -> None:
    data = msgspec.msgpack.encode(message, enc_hook=os.fsencode)
    pipe.writelines((len(data).to_bytes(_LENGTH_BYTES), data))
    pipe.flush()


def _receive(pipe: IO[bytes], kind: Any) -> Any:
    length = int.from_bytes(pipe.read(_LENGTH_BYTES))
    if not length or len(data := pipe.read(length)) < length:
        raise EOFError
    return msgspec.msgpack.decode(data, type=kind, dec_hook=lambda _, name: Path(os.fsdecode(name)))


def _answer(tools: Tools, job: Job, pipe: IO[bytes]) -> None:
    try:
        reply = _Reply(tools.do(job, threading.Event()))
    except Exception as error:
        if not isinstance(error, FedEDAuthError | OSError):
            log.exception("A job failed")
        reply = _Reply(error=explain(error), peers_fault=isinstance(error, PeerError))
    _send(pipe, reply)


def _serve() -> None:
    replies, tools, worker = os.fdopen(os.dup(1), "wb"), None, ThreadPoolExecutor(1)
    os.dup2(2, 1)  # Whatever a library prints must not be taken for a reply.
    with suppress(EOFError):
        while True:
            setting, job = _receive(sys.stdin.buffer, tuple[tuple[Path, int, float], Job])
            tools = tools or Tools(*setting)
            worker.submit(_answer, tools, job, replies)
    os._exit(0)  # Without waiting for a job that nobody wants any more.


if __name__ == "__main__":
    start_logging("json" if sys.argv[1] == "json" else "text")
    _serve()
