"""A federation whose private keys are all in the test's hands, and ways to drive the product."""

import asyncio
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from fededauth_broker.endpoint import Endpoint
from fededauth_broker.tasks import race, run
from fededauth_protocol import federation
from fededauth_protocol.envelope import Envelopes
from fededauth_protocol.identity import Keys
from fededauth_protocol.messages import Done
from fededauth_protocol.names import ROLES, digest_of
from fededauth_protocol.signed import sign
from fededauth_protocol.subject import Subject
from fededauth_protocol.tags import Tag

ROOT = Path(__file__).parent.parent
FEDEDAUTH = [sys.executable, "-m", "fededauth"]
QUICK = ("--config", ROOT / "tests/quick.toml", "--no-alone")
SOME_DIGEST = digest_of(b"")


class Federation:
    def __init__(self, folder, sites):
        self.folder = folder
        self.keys = {name: Keys.create(folder / name, name) for name in (*ROLES, *sites)}
        self.identities = {name: keys.identity for name, keys in self.keys.items()}
        operator = self.keys["operator"]
        self.trust = federation.found(
            folder, "test", operator, *map(self.identities.get, ROLES[1:]), Subject()
        )
        federation.admit(folder, operator, map(self.identities.get, sites))

    def paths(self, name, broker):
        """The config keys that the authenticator and the coordinator share."""
        return {
            "state": self.folder / name,
            "trust": self.folder / "trust.json",
            "roster": self.folder / "roster.json",
            "broker": broker,
        }

    def envelopes(self, name):
        return Envelopes(self.keys[name], self.trust, self.identities)

    def endpoint(self, name, broker, handler=None):
        async def agree(*_):
            return Done()

        return Endpoint(self.envelopes(name), broker, self.folder, handler or agree)

    def tag(self, site, signer="authenticator", **changes):
        fields = {
            "federation": "test",
            "epoch": 1,
            "site": site,
            "site_key": self.identities[site].fingerprint,
            "class_counts": (20, 20),
            "serial": 5,
            "issued": time.time(),
            "expires": time.time() + 3600,
        } | dict.fromkeys(("dataset", "encoder", "golden_set", "policy"), SOME_DIGEST)
        return sign(self.keys[signer], Tag(**fields | changes))


def play(script, *daemons, seconds=180):
    """Run a coroutine beside daemons, and return its result."""

    async def timed():
        async with asyncio.timeout(seconds):
            return await script

    return run(race(timed(), *(daemon.run() for daemon in daemons)))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


def wait_for(condition, seconds=180):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "timed out"
        time.sleep(0.05)


def fededauth(*arguments, expect=0, program=FEDEDAUTH, **options):
    result = subprocess.run(
        [*program, *map(str, arguments)], capture_output=True, text=True, timeout=500, **options
    )
    assert result.returncode == expect, result.stderr
    assert "Traceback" not in result.stderr
    return result


@contextmanager
def plain_client(broker, subscription=None):
    """An MQTT client with no keys. Yields it, and the list of what it receives."""
    heard, ready = [], []
    client = Client(CallbackAPIVersion.VERSION2)
    client.on_connect = lambda *_: client.subscribe(subscription or "unused")
    client.on_subscribe = lambda *_: ready.append(True)
    client.on_message = lambda _, __, message: heard.append((message.topic, message.payload))
    client.connect(broker.host, broker.port)
    client.loop_start()
    try:
        wait_for(lambda: ready, 20)
        yield client, heard
    finally:
        client.disconnect()
        client.loop_stop()
