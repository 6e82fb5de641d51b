"""A federation whose private keys are all in the test's hands, and ways to drive the product."""

import asyncio
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from fededauth_broker.address import BrokerAddress
from fededauth_broker.endpoint import Endpoint
from fededauth_broker.mosquitto import free_port
from fededauth_broker.tasks import race, run
from fededauth_protocol.audit import START, Head
from fededauth_protocol.enrolment import install, make_request
from fededauth_protocol.envelope import Envelopes
from fededauth_protocol.files import write_json
from fededauth_protocol.identity import Keys
from fededauth_protocol.lists import Bulletin, TagList
from fededauth_protocol.messages import Done
from fededauth_protocol.names import AUTHENTICATORS, digest_of
from fededauth_protocol.party import Party
from fededauth_protocol.register import found, open_register
from fededauth_protocol.release import Metrics, Rates, Release, Scoring, Share
from fededauth_protocol.signed import sign
from fededauth_protocol.state import query
from fededauth_protocol.subject import Subject
from fededauth_protocol.tags import Tag

ROOT = Path(__file__).parent.parent
FEDEDAUTH = [sys.executable, "-m", "fededauth"]
QUICK = ("--config", ROOT / "tests/quick.toml", "--no-alone")
TINY = ("--config", ROOT / "tests/tiny.toml", "--no-alone")
SOME_DIGEST = digest_of(b"")


class Federation:
    def __init__(self, folder, sites, authenticators=1):
        self.folder, screening = folder, AUTHENTICATORS[:authenticators]
        names = ("operator", *screening, "coordinator", *sites)
        self.keys = {name: Keys.create(folder / name, name) for name in names}
        self.identities = {name: keys.identity for name, keys in self.keys.items()}
        roles = [*map(self.identities.get, screening)], self.identities["coordinator"]
        self.trust = found(folder / "operator", "test", *roles, Subject())
        for name in self.keys:
            write_json(folder / name / "trust.json", self.trust)
        with self.register() as register:
            for site in sites:
                register.admit(self.identities[site])

    @contextmanager
    def register(self, days=30):
        """The roles get the new roster as a file."""
        with open_register(self.folder / "operator", days) as register:
            yield register
        for role in self.trust.daemons:
            self.party(role).take(register.party.bulletin())

    def list_tags(self, revoked=None, seconds=3600, signer="authenticator"):
        """Give the coordinator a tag list, as if from the authenticator."""
        keys, coordinator, now = self.keys[signer], self.party("coordinator"), time.time()
        held = coordinator.held(TagList, signer)
        listed = TagList(
            federation="test",
            serial=held.serial + 1 if held else 1,
            issued=now,
            expires=now + seconds,
            revoked=revoked or {},
            head=sign(keys, Head(federation="test", role=signer, entries=0, digest=START)),
        )
        coordinator.take(Bulletin(signer, (), sign(keys, listed)))

    def party(self, name):
        return Party(self.folder / name)

    def paths(self, name, broker):
        return {"state": self.folder / name, "broker": broker}

    def envelopes(self, name):
        return Envelopes(self.keys[name], self.trust, self.identities)

    def endpoint(self, name, broker, handler=None):
        return Endpoint(self.party(name), broker, self.folder, handler or agree)

    def tag(self, site, signer="authenticator", **changes):
        fields = {
            "federation": "test",
            "site": site,
            "site_key": self.identities[site].fingerprint,
            "class_counts": (20, 20),
            "serial": 5,
            "issued": time.time(),
            "expires": time.time() + 3600,
        } | dict.fromkeys(("dataset", "encoder", "golden_set", "policy"), SOME_DIGEST)
        return sign(self.keys[signer], Tag(**fields | changes))


def record_of(model, head, rounds=1):
    """For tests that need a release's record, and never run its model."""
    whole = Share.of(1, 1)
    return Release(
        federation="test",
        rounds=rounds,
        created=0,
        **dict.fromkeys(("model", "weights"), digest_of(model)),
        image_size=64,
        classes=("a", "b"),
        preprocessing="chip-crop/1",
        scoring=Scoring(1, 0, 1, 1, 0),
        validation=Metrics(*[1] * 7),
        rates=Rates(*[whole] * 6),
        audit=head,
    )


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


def fededauth(*arguments, expect=0, program=FEDEDAUTH, seconds=300, **options):
    result = subprocess.run(
        [*program, *map(str, arguments)], capture_output=True, text=True, timeout=seconds, **options
    )
    assert result.returncode == expect, result.stderr
    assert "Traceback" not in result.stderr
    return result


@contextmanager
def plain_client(broker, subscription=None, client_id=""):
    """An MQTT client with no keys. Yields it, and the list of what it receives."""
    heard, ready = [], []
    client = Client(CallbackAPIVersion.VERSION2, client_id)
    if tls := broker.tls():
        client.tls_set_context(tls)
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


class Enrolled:
    """Every party has gone through enrolment, and has a certificate."""

    NAMES = ("authenticator", "coordinator", "broker", "lab-a", "lab-b")

    def __init__(self, folder):
        self.folder, self.operator, self.port = folder, folder / "operator", free_port()
        requests = [make_request(folder / name, name) for name in self.NAMES]
        found(self.operator, "test", [requests[0].identity], requests[1].identity, Subject())
        with open_register(self.operator) as register:
            for request in requests:
                register.approve(request, 397, "localhost")
        self.install_all(register)

    def install_all(self, register):
        for identity, grant in register.grants(*self._broker()):
            install(self.folder / identity.name, grant.verify())

    def grant(self, request, days=397, **options):
        with open_register(self.operator) as register:
            register.approve(request, days, "localhost", **options)
        return next(register.grants(*self._broker()))[1]

    def _broker(self):
        return f"mqtts://localhost:{self.port}", (self.operator / "ca.pem").read_text()

    def address(self, name, **changes):
        files = {
            "ca_file": self.folder / name / "ca.pem",
            "certificate": self.folder / name / "tls.pem",
        }
        return BrokerAddress(**{"url": self._broker()[0], **files} | changes)

    def endpoint(self, name, handler=None, **changes):
        party = Party(self.folder / name)
        return Endpoint(party, self.address(name, **changes), self.folder, handler or agree)


async def agree(*_):
    return Done()


def refusals(folder):
    return query(folder, "SELECT site, round, reason FROM refusals ORDER BY id")
