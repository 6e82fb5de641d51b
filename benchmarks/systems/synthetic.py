"""Agents that do all but train: `python synthetic.py CONFIG...`.

The synthetic update is the same small noise at every site, so it is made once. Only the head's
bias differs, by the site's number, so that the aggregate shows whose updates went into it. It is
encoded, signed, encrypted and checked like any other.
"""

import sys
from pathlib import Path

import numpy as np

from fededauth_agent.config import AgentConfig
from fededauth_agent.daemon import Agent
from fededauth_agent.jobs import Learn
from fededauth_agent.workbench import Workbench
from fededauth_broker import mosquitto, tasks
from fededauth_models.deltas import decode, encode
from fededauth_protocol.files import read_config
from fededauth_protocol.tensors import Tensors, pack, unpack

NOISE: Tensors = {}


def bias_of(site: str) -> float:
    return int(site.rpartition("-")[2]) * 2.0**-24


class Synthetic(Agent):
    async def learn(self, job: Learn) -> bytes:
        weights, random = decode(unpack(job.model)), np.random.default_rng(0)
        for name in sorted(weights.keys() - NOISE.keys()):
            NOISE[name] = 1e-7 * random.random(weights[name].shape, np.float32)
        own = {"fc.bias": np.full(2, bias_of(self.name), np.float32)}
        return pack(encode(NOISE | own, job.recipe.precision))


def main() -> None:
    mosquitto.allow_many_files()
    configs = [read_config(Path(file), AgentConfig) for file in sys.argv[1:]]
    bench = Workbench(configs[0])
    tasks.run(tasks.race(*(Synthetic(config, bench).run() for config in configs)))


if __name__ == "__main__":
    main()
