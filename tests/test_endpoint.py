"""Requests and blobs through a real broker."""

import asyncio
import random
import shutil
import socket
import ssl
import subprocess
import time

import pytest

from fededauth_broker import link, mosquitto
from fededauth_broker.address import BrokerAddress
from fededauth_broker.tasks import Worker, race
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.messages import Done, Hello, Letter, Pong, Status, Terms
from parties import plain_client, play, until

DATA = random.Random(0).randbytes(12_000_000)


def pair(federation, broker, handler=None):
    return federation.endpoint("lab-a", broker), federation.endpoint("coordinator", broker, handler)


async def transfer(site, coordinator, data=DATA):
    await site.ask("coordinator", Hello(), Done)
    with site.blobs.offer(data) as offer:
        return await coordinator.blobs.fetch("lab-a", offer.to("coordinator"), len(data))


def test_a_large_blob_passes_a_broker_capped_at_128_kb(federation, broker):
    endpoints = pair(federation, broker)
    assert play(transfer(*endpoints), *endpoints) == DATA


def test_a_transfer_resumes_after_the_broker_is_killed(federation, tmp_path):
    port = mosquitto.free_port()
    brokers = [mosquitto.start_mosquitto(tmp_path, port)]
    site, coordinator = pair(federation, BrokerAddress(url=f"mqtt://127.0.0.1:{port}"))

    async def kill_midway():
        while coordinator.link.bytes_received < len(DATA) // 3:
            await asyncio.sleep(0)
        brokers[0].kill()
        brokers[0].wait()
        brokers.append(mosquitto.start_mosquitto(tmp_path, port))
        await asyncio.Event().wait()

    try:
        assert play(race(transfer(site, coordinator), kill_midway()), site, coordinator) == DATA
    finally:
        mosquitto.stop(brokers[-1])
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
    port = mosquitto.free_port()
    process = mosquitto.start_mosquitto(
        tmp_path, port, "allow_anonymous true\nmax_packet_size 10000000\n"
    )
    broker = BrokerAddress(url=f"mqtt://127.0.0.1:{port}")
    site, coordinator = pair(federation, broker)
    junk = [
        b"",
        b"{}",
        b"\x01\0\0\0\x01" + bytes(200),
        DATA[:5000],
        DATA[:127_500],
        DATA[:3_000_000],
    ]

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
        mosquitto.stop(process)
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
        return Pong(0)

    site, coordinator = pair(federation, broker, odd)
    with pytest.raises(PeerError, match="replied with Pong"):
        play(site.ask("coordinator", Hello(), Done), site, coordinator)


def test_hundreds_of_agents_share_a_process_with_no_delay_on_the_wire(broker):
    links = [link.Link(broker, "lab", [f"topic/{index}"], None) for index in range(400)]

    async def script():
        await asyncio.gather(*(one.connected.wait() for one in links))
        connection = links[-1]._session._client.socket()
        return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

    assert play(script(), *links, seconds=60)


def test_a_message_that_no_broker_would_take_is_never_sent(federation):
    letter = Letter(bytes(16), "reply", Status("a" * 127_000))
    with pytest.raises(ValueError, match="must travel as a blob"):
        federation.envelopes("lab-a").wrap("coordinator", letter)


def test_training_outlasts_several_keepalives(federation, broker, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "KEEPALIVE", 1)

    def compute():
        end = time.monotonic() + 4
        while time.monotonic() < end:
            sum(range(1000))

    play(Worker().call(compute), federation.endpoint("lab-a", broker))
    assert (tmp_path / "broker/mosquitto.log").read_text().count("New client connected") == 1


def test_tls_with_a_password(federation, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    key, certificate, passwords = (
        folder / "tls.pem",
        folder / "ca.pem",
        folder / "mosquitto.passwords",
    )
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=broker -days 1 -addext"
    subprocess.run(
        [*request.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    tool = shutil.which("mosquitto_passwd")
    subprocess.run([tool, "-c", "-b", passwords, "lab", "p@ss/word"], check=True)
    port = mosquitto.free_port()
    settings = (
        f"cafile ca.pem\ncertfile ca.pem\nkeyfile {key.name}\n"
        f"password_file {passwords.name}\nallow_anonymous false\n"
    )
    process = mosquitto.start_mosquitto(folder, port, settings)
    url = f"mqtts://lab:p%40ss%2Fword@127.0.0.1:{port}"
    try:
        endpoints = pair(federation, BrokerAddress(url=url, ca_file=certificate))
        assert play(transfer(*endpoints), *endpoints) == DATA
    finally:
        mosquitto.stop(process)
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
