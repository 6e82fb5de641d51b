"""Run a broker on loopback: Mosquitto with a generated config, or amqtt where that is missing."""

import asyncio
import logging
import os
import shutil
import socket
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Literal, NoReturn

from msgspec import Meta

from fededauth_protocol.envelope import MAX_PACKET_BYTES
from fededauth_protocol.errors import FedEDAuthError, InputError, SetupError, require_extra
from fededauth_protocol.files import Settings, write_atomically

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
_START_SECONDS = 20
# Where packages put it, often off a user's PATH.
_MOSQUITTO_FOLDERS = (
    "/usr/sbin",
    "/usr/local/sbin",
    "/opt/homebrew/sbin",
    r"C:\Program Files\mosquitto",
)


class BrokerConfig(Settings, frozen=True):
    state: Path
    port: Annotated[int, Meta(ge=1, le=65535)] = 1883
    program: Literal["mosquitto", "amqtt"] = "mosquitto"


def find_mosquitto() -> str | None:
    """`FEDEDAUTH_MOSQUITTO` names the program, if it is somewhere unusual."""
    folders = os.pathsep.join([*os.get_exec_path(), *_MOSQUITTO_FOLDERS])
    return shutil.which(os.environ.get("FEDEDAUTH_MOSQUITTO", "mosquitto"), path=folders)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


async def serve(config: BrokerConfig) -> NoReturn:
    try:
        socket.create_server((HOST, config.port)).close()
    except OSError as error:
        raise InputError(
            f"Cannot listen on {HOST}:{config.port}: {os.strerror(error.errno or 0)}. "
            "Choose another port."
        ) from error
    if config.program == "amqtt":
        async with _amqtt(config.port):
            log.info("amqtt is listening on mqtt://%s:%d", HOST, config.port)
            await asyncio.Event().wait()
    process = start_mosquitto(config.state, config.port)
    try:
        log.info("Mosquitto is listening on mqtt://%s:%d", HOST, config.port)
        while process.poll() is None:
            await asyncio.sleep(0.5)
        raise FedEDAuthError(f"Mosquitto stopped. See {config.state / 'mosquitto.log'}.")
    finally:
        stop(process)


def start_mosquitto(folder: Path, port: int, extra_config: str = "") -> subprocess.Popen[bytes]:
    """Returns once it accepts connections."""
    program = find_mosquitto()
    if program is None:
        raise SetupError(
            "Mosquitto is not installed. Install it (apt install mosquitto, brew install "
            'mosquitto), or set program = "amqtt" for a slower embedded broker.'
        )
    config = (
        f"listener {port} {HOST}\n"
        "allow_anonymous true\n"
        "persistence false\n"
        "set_tcp_nodelay true\n"
        f"max_packet_size {MAX_PACKET_BYTES}\n"
        "log_dest stderr\n"
        f"{extra_config}"
    )
    write_atomically(folder / "mosquitto.conf", config.encode())
    with (folder / "mosquitto.log").open("ab") as output:
        process = subprocess.Popen(
            [program, "-c", str(folder / "mosquitto.conf")],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        wait_until_listening(process, port, folder / "mosquitto.log")
    except BaseException:
        stop(process)
        raise
    return process


def wait_until_listening(process: subprocess.Popen[bytes], port: int, its_log: Path) -> None:
    give_up = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < give_up:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return
        time.sleep(0.02)
    raise FedEDAuthError(f"The broker did not start. See {its_log}.")


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


@asynccontextmanager
async def _amqtt(port: int) -> AsyncIterator[None]:
    require_extra("all", "The embedded broker")
    from amqtt.broker import Broker

    broker = Broker(
        {
            "listeners": {"default": {"type": "tcp", "bind": f"{HOST}:{port}"}},
            "plugins": {
                "amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}
            },
        }
    )
    await broker.start()
    try:
        yield
    finally:
        await broker.shutdown()
