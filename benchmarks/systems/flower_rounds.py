"""Flower's side of the rounds: a SuperLink and a SuperNode for each site, without TLS."""

import os
import time
from pathlib import Path

import numpy as np

from fededauth_broker.mosquitto import free_port, wait_until_listening
from fededauth_protocol.tensors import Tensors
from meters import Group, Overhead, Turnstile, memory, overhead

HERE = Path(__file__).parent
PROGRAMS = HERE.parent.parent / ".venv-flower/bin"
ENVIRONMENT = os.environ | {
    "PATH": os.pathsep.join([str(PROGRAMS), *os.get_exec_path()]),
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on loopback.
}


def measure(work: Path, model: Tensors, sites: int, rounds: int) -> tuple[Overhead, float, float]:
    """Also the server's peak once it tries the model in torch, and an idle SuperNode's memory."""
    work.mkdir(parents=True)
    np.savez(work / "model.npz", **model)
    port, peaks = free_port(), [0.0]
    connection = f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "127.0.0.1:{port}"\n'
    (work / "config.toml").write_text(connection + "insecure = true\n")

    def participations() -> int:
        return sites * (len([*work.glob("round-*")]) - 1)

    with Group(work / "logs", ENVIRONMENT | {"FLWR_HOME": str(work)}) as group:
        options = ("--insecure", "--host", "127.0.0.1", "--port")
        link = group.start(
            "superlink",
            PROGRAMS / "flower-superlink",
            *options,
            port,
            "--disable-runtime-dependency-installation",
        )
        wait_until_listening(link, port, work / "logs/superlink.log")
        turnstile = Turnstile(port)
        for site in range(sites):
            towards = ("--superlink", f"127.0.0.1:{turnstile.port}")
            group.start(
                f"node-{site}", PROGRAMS / "flower-supernode", *options, free_port(), *towards
            )
        settings = f"work='{work}' sites={sites} rounds={rounds}"
        group.start("run", PROGRAMS / "flwr", "run", HERE / "flower_app", "--run-config", settings)
        server = [group.processes["superlink"]]
        cost = overhead(group, server, turnstile, participations, (sites, sites * rounds))
        group.wait(lambda: participations() > sites * rounds, lambda: peaks.append(memory(*server)))
        time.sleep(10)
        return cost, max(peaks), min(memory(group.processes[f"node-{n}"]) for n in range(sites))
