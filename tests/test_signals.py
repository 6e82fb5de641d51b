"""A daemon that is told to stop does so between steps."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, signal, sys
from fededauth_broker.tasks import run
from fededauth_protocol.signals import stop_as_on_ctrl_c

async def step():
    signal.raise_signal(getattr(signal, sys.argv[1]))
    print("the step ended")

async def serve():
    task = asyncio.create_task(step())
    await asyncio.sleep(30)

signal.signal(signal.SIGINT, signal.SIG_IGN)
if sys.argv[1] == "SIGTERM":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
stop_as_on_ctrl_c()
try:
    run(serve())
except KeyboardInterrupt:
    print("stopped")
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_in_the_middle_of_a_task_lets_its_step_end(name):
    result = subprocess.run([sys.executable, "-c", PROGRAM, name], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("the step ended\nstopped\n", "")
