"""Requests and blobs through a real broker."""

import asyncio
import random
import shutil
import ssl
import subprocess

import pytest

from fededauth_broker import link, server
from fededauth_broker.address import BrokerAddress
from fededauth_broker.tasks import race
from fededauth_protocol.blobs import Offer
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.messages import Done, Hello, Terms
from parties import SOME_DIGEST, plain_client, play, until

DATA = random.Random(0).randbytes(12_000_000)


def pair(federation, broker, handler=None):
    return federation.endpoint("lab-a", broker), federation.endpoint("coordinator", broker, handler)


async def transfer(site, coordinator, data=DATA):
    await site.ask("coordinator", Hello(), Done)
    with site.blobs.offer(data) as offer:
        received = await coordinator.blobs.fetch("lab-a", offer.to("coordinator"), len(data))
        await until(lambda: offer.receipts)
    return received


def test_a_large_blob_passes_a_broker_capped_at_128_kb(federation, broker):
    endpoints = pair(federation, broker)
    assert play(transfer(*endpoints), *endpoints) == DATA


def test_a_transfer_resumes_after_the_broker_is_killed(federation, tmp_path):
    port = server.free_port()
    brokers = [server.start_mosquitto(tmp_path, port)]
    site, coordinator = pair(federation, BrokerAddress(url=f"mqtt://127.0.0.1:{port}"))

    async def kill_midway():
        while coordinator.link.bytes_received < len(DATA) // 3:
            await asyncio.sleep(0)
        brokers[0].kill()
        brokers[0].wait()
        brokers.append(server.start_mosquitto(tmp_path, port))
        await asyncio.Event().wait()

    try:
        assert play(race(transfer(site, coordinator), kill_midway()), site, coordinator) == DATA
    finally:
        server.stop(brokers[-1])
    assert len(brokers) == 2
    assert coordinator.link.bytes_received < 1.25 * len(DATA)


def test_a_repeated_request_is_handled_once(federation, broker):
    handled = []

    async def count(sender, _):
        handled.append(sender)
        return Done()

    site, coordinator = pair(federation, broker, count)

    async def replay(client, heard):
        await site.ask("coordinator", Hello(), Done)
        await until(lambda: heard)
        before = site.link.bytes_received
        client.publish(*heard[0])
        await until(lambda: site.link.bytes_received > before)

    with plain_client(broker, "fededauth/test/coordinator/#") as spy:
        play(replay(*spy), site, coordinator)
    assert handled == ["lab-a"]


def test_malformed_and_oversize_messages_stop_nobody(federation, tmp_path):
    port = server.free_port()
    process = server.start_mosquitto(tmp_path, port, "max_packet_size 10000000\n")
    broker = BrokerAddress(url=f"mqtt://127.0.0.1:{port}")
    site, coordinator = pair(federation, broker)
    junk = [b"", b"{}", b"\x01" + bytes(200), DATA[:5000], DATA[:127_500], DATA[:3_000_000]]

    async def script(client):
        await site.ask("coordinator", Hello(), Done)
        for topic in ("coordinator/lab-a", "coordinator/who", "coordinator/", "lab-a/coordinator"):
            for payload in junk:
                client.publish(f"fededauth/test/{topic}", payload, retain=True)
        await until(lambda: coordinator.dropped.total() >= 15 and site.dropped.total() >= 5)
        return await transfer(site, coordinator)

    try:
        with plain_client(broker) as (client, _):
            assert play(script(client), site, coordinator) == DATA
    finally:
        server.stop(process)
    assert set(coordinator.dropped) >= {
        "oversize message",
        "truncated message",
        "sender is not on the roster",
        "not signed by lab-a",
    }


def test_a_failing_handler_gives_a_denial_and_leaks_nothing(federation, broker):
    async def fail(*_):
        raise KeyError("a secret")

    site, coordinator = pair(federation, broker, fail)
    with pytest.raises(PeerError, match="denied it: 'internal error'"):
        play(site.ask("coordinator", Hello(), Terms), site, coordinator)


def test_only_a_recipient_can_pull_and_only_up_to_its_limit(federation, broker):
    site, coordinator = pair(federation, broker)

    async def script():
        await site.ask("coordinator", Hello(), Done)
        with site.blobs.offer(b"update") as offer:
            with pytest.raises(PeerError, match="no longer offers"):
                await coordinator.blobs.fetch("lab-a", offer.to("lab-b"), 100)
            with pytest.raises(PeerError, match="oversize"):
                await coordinator.blobs.fetch("lab-a", offer.to("coordinator"), 5)

    play(script(), site, coordinator)


def test_a_reply_of_the_wrong_type_is_refused(federation, broker):
    async def odd(*_):
        return Terms(Offer(b"").to("lab-a"), SOME_DIGEST, SOME_DIGEST)

    site, coordinator = pair(federation, broker, odd)
    with pytest.raises(PeerError, match="replied with Terms"):
        play(site.ask("coordinator", Hello(), Done), site, coordinator)


def test_the_connection_outlasts_several_keepalives(federation, broker, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "KEEPALIVE", 1)
    play(asyncio.sleep(5), federation.endpoint("lab-a", broker))
    assert (tmp_path / "broker/mosquitto.log").read_text().count("New client connected") == 1


def test_tls_with_a_password(federation, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    key, certificate, passwords = folder / "key.pem", folder / "ca.pem", folder / "passwords"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=broker -days 1 -addext"
    subprocess.run(
        [*request.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    tool = shutil.which("mosquitto_passwd")
    subprocess.run([tool, "-c", "-b", passwords, "lab", "p@ss/word"], check=True)
    port = server.free_port()
    settings = (
        f"user root\ncertfile {certificate}\nkeyfile {key}\n"
        f"password_file {passwords}\nallow_anonymous false\n"
    )
    process = server.start_mosquitto(folder, port, settings)
    url = f"mqtts://lab:p%40ss%2Fword@127.0.0.1:{port}"
    try:
        endpoints = pair(federation, BrokerAddress(url=url, ca_file=certificate))
        assert play(transfer(*endpoints), *endpoints) == DATA
    finally:
        server.stop(process)
    assert BrokerAddress(url=url).tls().verify_mode == ssl.CERT_REQUIRED
    assert "word" not in str(BrokerAddress(url=url))


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("mqtt://broker.example", "needs TLS"),
        ("http://127.0.0.1", "not usable"),
        ("127.0.0.1:1883", "not usable"),
        ("mqtt://127.0.0.1:port", "not usable"),
        ("mqtts://", "not usable"),
    ],
)
def test_an_unsafe_or_wrong_url_is_refused(url, reason):
    with pytest.raises(InputError, match=reason):
        BrokerAddress(url=url)
