"""A deployed agent's jobs, in a process of their own."""

import asyncio
from contextlib import suppress

import numpy as np
import psutil
import pytest

from fededauth_agent import workbench
from fededauth_agent.config import AgentConfig
from fededauth_agent.jobs import Embed, Learn
from fededauth_agent.workbench import Workbench
from fededauth_broker.address import BrokerAddress
from fededauth_models.deltas import encode
from fededauth_protocol.errors import FedEDAuthError, PeerError
from fededauth_protocol.messages import Recipe
from fededauth_protocol.tensors import pack
from parties import play, until


def annexes():
    found = []
    for one in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if one.status() == "zombie" or "annex" in str(one.cmdline()):
                found.append(one)
    return found


@pytest.fixture
def config(tmp_path):
    broker = BrokerAddress(url="mqtt://127.0.0.1")
    return AgentConfig(state=tmp_path / "état", images=tmp_path, broker=broker, threads=1)


def test_an_annex_trains_as_a_thread_does_and_ends_when_idle(
    config, pretrained, train, monkeypatch
):
    bench = Workbench(config, apart=True)
    snapshot = bench.cache.path(bench.cache.put(train.subset(np.arange(8)).snapshot()))
    frozen, model = bench.cache.put(pack(pretrained[0])), pack(encode(pretrained[1]))
    job = Learn(frozen, model, snapshot, Recipe(1e-3, 8, 1, 8, 0))

    async def script():
        update = await bench.do(job)
        (first,) = annexes()
        monkeypatch.setattr(workbench, "IDLE_SECONDS", 0.2)
        assert await bench.do(job) == update == await Workbench(config).do(job)
        await until(lambda: not first.is_running())

    play(script(), seconds=60)


def test_jobs_side_by_side_give_what_they_give_alone(config, pretrained, train):
    bench = Workbench(config, lanes=2)
    snapshot = bench.cache.path(bench.cache.put(train.subset(np.arange(8)).snapshot()))
    frozen, model = bench.cache.put(pack(pretrained[0])), pack(encode(pretrained[1]))
    jobs = [Learn(frozen, model, snapshot, Recipe(1e-3, 4, 1, 8, seed)) for seed in range(3)]

    async def script():
        together = await asyncio.gather(*map(bench.do, jobs))
        assert together == [await bench.do(job) for job in jobs]
        assert len(set(together)) == 3

    play(script(), seconds=60)


def test_a_refused_killed_or_abandoned_job_leaves_no_process(config):
    bench = Workbench(config, apart=True)
    job = Embed(bench.cache.put(b"not a model"), 64, config.images, None)

    async def start():
        await until(lambda: not annexes())
        task = asyncio.create_task(bench.do(job))
        await until(annexes)
        return task

    async def script():
        with pytest.raises(PeerError, match="the encoder is refused"):
            await bench.do(job)
        task = await start()
        annexes()[0].kill()
        with pytest.raises(FedEDAuthError, match="ended with status -9"):
            await task
        (await start()).cancel()
        await until(lambda: not annexes())

    play(script(), seconds=60)
