"""`broker run`: Mosquitto with mutual TLS once enrolled, and otherwise open on loopback."""

import asyncio
import logging
import os
import socket
import time
from pathlib import Path
from typing import Annotated, Literal, NoReturn

from msgspec import Meta

from fededauth_broker import mosquitto
from fededauth_broker.address import is_loopback
from fededauth_broker.monitoring import Monitor, MonitoringSettings
from fededauth_broker.tasks import race
from fededauth_protocol.certificates import CA_FILE, TLS_FILE, is_list_of, read_certificate
from fededauth_protocol.errors import FedEDAuthError, InputError, require_extra
from fededauth_protocol.files import Settings
from fededauth_protocol.identity import KEYS_FILE
from fededauth_protocol.lists import Roster
from fededauth_protocol.messages import Status
from fededauth_protocol.names import BROKER
from fededauth_protocol.party import Party
from fededauth_protocol.state import lock_folder

log = logging.getLogger(__name__)

_SHORTEST_LIFE, _MOST_EARLY_DEATHS = 2.0, 5


class BrokerConfig(Settings, frozen=True):
    state: Path
    port: Annotated[int, Meta(ge=1, le=65535)] = 1883
    host: Annotated[str, Meta(pattern=r"\A[\w.:-]+\Z")] = mosquitto.LOOPBACK
    program: Literal["mosquitto", "amqtt"] = "mosquitto"
    monitoring: MonitoringSettings = MonitoringSettings()


async def serve(config: BrokerConfig) -> NoReturn:
    party = Party(config.state, BROKER) if (config.state / KEYS_FILE).exists() else None
    if party is None and not is_loopback(config.host):
        raise InputError(
            f"Listening on {config.host} needs TLS. Get the broker a certificate with: "
            f"fededauth enrol request broker --state {config.state}"
        )
    if party and config.program == "amqtt":
        raise InputError("An enrolled broker must be Mosquitto: amqtt has no access rules.")
    config.state.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock_folder(config.state):
        mosquitto.stop_orphan(config.state)
        require_port(config)
        if config.program == "amqtt":
            await _run_amqtt(config)
        if party is None:
            await _keep_mosquitto(config, None)
        status = Status(f"Listening on {config.host}:{config.port}, with mutual TLS")
        monitor = Monitor(party, config.monitoring, lambda: status)
        await race(_keep_mosquitto(config, party), monitor.run(5))


def require_port(config: BrokerConfig) -> None:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        socket.create_server((config.host, config.port), family=family).close()
    except OSError as error:
        remedy = "Choose another port or host."
        if isinstance(error, PermissionError):
            remedy = "A port under 1024 needs root, or the systemd unit."
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise InputError(
            f"Cannot listen on {config.host}:{config.port}: {reason}. {remedy}"
        ) from error


async def _keep_mosquitto(config: BrokerConfig, party: Party | None) -> NoReturn:
    """It is started afresh for a new certificate or CRL: a reload would leave a revoked site
    connected. The others are back within seconds.
    """
    its_log, early_deaths = config.state / mosquitto.LOG_FILE, 0
    while early_deaths < _MOST_EARLY_DEATHS:
        access, secrets = "allow_anonymous true\n", party and _credentials(party)
        if party and secrets:
            access = mosquitto.mutual_tls(party.folder, party.trust, secrets[0])
        process = mosquitto.start_mosquitto(config.state, config.port, access, config.host)
        started, scheme = time.monotonic(), "mqtts" if party else "mqtt"
        log.info("Mosquitto is listening on %s://%s:%d", scheme, config.host, config.port)
        try:
            while process.poll() is None and secrets == (party and _credentials(party)):
                if its_log.exists() and its_log.stat().st_size > mosquitto.MAX_LOG_BYTES:
                    its_log.with_suffix(".log.1").write_bytes(its_log.read_bytes())
                    os.truncate(its_log, 0)
                await asyncio.sleep(0.25)
            if process.returncode is not None:
                log.warning("Mosquitto stopped, and is started again. See %s", its_log)
                failed = process.returncode > 0 and time.monotonic() - started < _SHORTEST_LIFE
                early_deaths = early_deaths + 1 if failed else 0
        finally:
            mosquitto.stop(process)
    raise FedEDAuthError(f"Mosquitto keeps stopping. See {its_log}.")


def _credentials(party: Party) -> tuple[str | None, bytes]:
    """The CRL, unless it is another authority's, which would lock everyone out; and the rest."""
    party.refresh()
    roster, authority = party.held(Roster), read_certificate(party.folder / CA_FILE)
    crl = roster.crl if roster and is_list_of(roster.crl, authority) else None
    return crl, (party.folder / TLS_FILE).read_bytes()


async def _run_amqtt(config: BrokerConfig) -> NoReturn:
    require_extra("all", "The embedded broker")
    from amqtt.broker import Broker

    broker = Broker(
        {
            "listeners": {"default": {"type": "tcp", "bind": f"{config.host}:{config.port}"}},
            "plugins": {
                "amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}
            },
        }
    )
    await broker.start()
    try:
        log.info("amqtt is listening on mqtt://%s:%d", config.host, config.port)
        while True:
            await asyncio.sleep(3600)
    finally:
        await broker.shutdown()
