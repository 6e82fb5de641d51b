"""CPU and bytes per participation outside training: a real coordinator, agents and Mosquitto.

Training is replaced by a stored update, and the defences are off. All else is as deployed:
encoding, signatures, encryption, transport, checks of form, aggregation and the checkpoint.
"""

import asyncio
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from cells import Cells, table
from fededauth_agent.config import AgentConfig
from fededauth_agent.daemon import Agent
from fededauth_broker import mosquitto, tasks
from fededauth_broker.address import BrokerAddress
from fededauth_coordinator import history
from fededauth_coordinator.config import CoordinatorConfig, DefenceSettings, RoundSettings
from fededauth_coordinator.daemon import Coordinator
from fededauth_models.deltas import decode
from fededauth_models.folders import Labels
from fededauth_models.images import Stack
from fededauth_protocol.files import read_config
from fededauth_protocol.messages import Train
from fededauth_protocol.tensors import Tensors, unpack
from fededauth_simulation.layout import RunFolder
from fededauth_simulation.scenario import RoleSettings, Scenario
from fededauth_simulation.sites import make_sites
from fededauth_simulation.unscreened import grant_tags

WARM_UP, ROUNDS = 5, 40


class Idler(Agent):
    delta: Tensors | None = None

    async def learn(self, order: Train, model: bytes, pixels: Stack, labels: Labels) -> Tensors:
        weights, random = decode(unpack(model)), np.random.default_rng(0)
        if self.delta is None:
            self.delta = {n: 1e-6 * random.random(w.shape, np.float32) for n, w in weights.items()}
        return self.delta


async def measure(run: RunFolder, agents: list[Agent], broker: psutil.Process) -> np.ndarray:
    readings = []
    for rounds in (WARM_UP, WARM_UP + ROUNDS):
        while history.rounds_done(run.coordinator) < rounds:
            await asyncio.sleep(0.1)
        links = [agent.endpoint.link for agent in agents]
        readings.append(
            [
                time.process_time() + sum(broker.cpu_times()[:2]),
                sum(link.bytes_sent for link in links),
                sum(link.bytes_received for link in links),
                sum(history.rounds_by_site(run.coordinator).values()),
            ]
        )
    *spent, participations = np.diff(readings, axis=0)[0]
    return np.array(spent) / participations


def main() -> None:
    roles = RoleSettings(defences=DefenceSettings(enabled=False))
    scenario = Scenario(data=Cells("overhead", __doc__).corpus, roles=roles)
    with tempfile.TemporaryDirectory() as folder:
        run, sites, port = RunFolder(Path(folder)), make_sites(scenario)[:3], mosquitto.free_port()
        address = BrokerAddress(url=f"mqtt://127.0.0.1:{port}")
        run.enrol(sites, scenario)
        grant_tags(run, sites)
        agents = [Idler(read_config(run.agent_config(s, address, 1), AgentConfig)) for s in sites]
        config = run.coordinator_config(scenario, address, RoundSettings(count=1000), 1)
        coordinator = Coordinator(read_config(config, CoordinatorConfig))
        process = mosquitto.start_mosquitto(run.path / "broker", port)
        try:
            daemons = (daemon.run() for daemon in (coordinator, *agents))
            measuring = measure(run, agents, psutil.Process(process.pid))
            seconds, up, down = tasks.run(tasks.race(measuring, *daemons))
        finally:
            mosquitto.stop(process)
    table(
        ["CPU seconds", "MB up", "MB down"],
        [[f"{seconds:.3f}", f"{up / 1e6:.2f}", f"{down / 1e6:.2f}"]],
    )


if __name__ == "__main__":
    main()
