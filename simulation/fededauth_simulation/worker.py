"""One process of a simulation: `python -m fededauth_simulation.worker ROLE CONFIG...`.

It stops when its standard input closes, so it cannot outlive the simulation, however that ends.
Its one line of output is an `Exit`.
"""

import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import msgspec

from fededauth_broker import tasks
from fededauth_broker.link import Link
from fededauth_protocol.errors import FedEDAuthError, ValidationFailedError, explain
from fededauth_protocol.files import read_config
from fededauth_protocol.logs import start_logging
from fededauth_protocol.signals import stop_as_on_ctrl_c

LANES = 2
"""Jobs at a time in a process of agents, since much of a cohort often falls into one."""


class Exit(msgspec.Struct):
    error: str | None = None
    exit_code: int = 1
    bytes_up: int = 0
    bytes_down: int = 0
    cpu_s: float = 0.0

    @property
    def failed(self) -> bool:
        """A model that is not fit to release is a result of the simulation, not a fault."""
        return self.error is not None and self.exit_code != ValidationFailedError.exit_code


def _run(role: str, configs: list[Path], links: list[Link]) -> None:
    if role == "broker":
        from fededauth_broker.server import BrokerConfig, serve

        tasks.run(serve(read_config(configs[0], BrokerConfig)))
    elif role == "authenticator":
        from fededauth_authenticator.config import AuthenticatorConfig
        from fededauth_authenticator.daemon import Authenticator

        tasks.run(Authenticator(read_config(configs[0], AuthenticatorConfig)).run())
    elif role == "coordinator":
        from fededauth_coordinator.config import CoordinatorConfig
        from fededauth_coordinator.daemon import Coordinator

        tasks.run(Coordinator(read_config(configs[0], CoordinatorConfig)).run("release"))
    elif role == "alone":
        from fededauth_simulation.comparison import Comparison

        read_config(configs[0], Comparison).run()
    else:
        from fededauth_agent.config import AgentConfig
        from fededauth_agent.workbench import Workbench
        from fededauth_broker.mosquitto import allow_many_files
        from fededauth_simulation.liars import make_agent

        allow_many_files()
        settings = [read_config(config, AgentConfig) for config in configs]
        room = int(os.environ["OMP_NUM_THREADS"]) // settings[0].threads
        bench = Workbench(settings[0], lanes=min(LANES, room))
        agents = [make_agent(config, bench) for config in settings]
        links += [agent.endpoint.link for agent in agents]
        tasks.run(tasks.race(*(agent.run() for agent in agents)))


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    if sys.platform == "win32":  # There, os.kill would end the process with no word.
        signal.raise_signal(signal.SIGTERM)
    else:
        os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    start_logging("text")
    result = Exit()
    links: list[Link] = []
    try:
        stop_as_on_ctrl_c()
        threading.Thread(target=_stop_with_parent, daemon=True).start()
        _run(sys.argv[1], [Path(config) for config in sys.argv[2:]], links)
    except KeyboardInterrupt:
        pass
    except Exception as error:
        logging.getLogger("fededauth_simulation").exception("Stopped")
        result.error = explain(error)
        result.exit_code = error.exit_code if isinstance(error, FedEDAuthError) else 1
    try:
        result.bytes_up = sum(link.bytes_sent for link in links)
        result.bytes_down = sum(link.bytes_received for link in links)
        result.cpu_s = time.process_time()
        os.write(sys.stdout.fileno(), b"\n" + msgspec.json.encode(result))
    finally:
        os._exit(0)  # Without waiting for a training run that nobody wants any more.


if __name__ == "__main__":
    main()
