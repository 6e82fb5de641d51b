"""The broker that `fededauth broker run` sets up, and what `doctor` says of others."""

import asyncio
import os
import socket
import ssl
import subprocess
import time
from base64 import b64encode
from contextlib import contextmanager, suppress

import psutil
import pytest

from fededauth_broker import diagnosis, mosquitto
from fededauth_broker.address import BrokerAddress
from fededauth_broker.server import BrokerConfig
from fededauth_protocol.enrolment import install, make_request
from fededauth_protocol.files import write_config
from fededauth_protocol.messages import Done, Hello, Pong
from fededauth_protocol.party import Party
from fededauth_protocol.register import open_register
from parties import FEDEDAUTH, Enrolled, fededauth, plain_client, play, wait_for


@contextmanager
def running(group):
    config = BrokerConfig(state=group.folder / "broker", port=group.port)
    command = [*FEDEDAUTH, "broker", "run", "-c", write_config(group.folder / "b.toml", config)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            assert b"listening on mqtts://127.0.0.1" in process.stderr.readline()
            yield process
        finally:
            process.terminate()


@pytest.fixture
def group(tmp_path):
    group = Enrolled(tmp_path)
    with running(group) as group.process:
        yield group


def greets(group, site="lab-a", **changes):
    asker = group.endpoint(site, **changes)
    return play(asker.ask("coordinator", Hello(), Done), asker, group.endpoint("coordinator"))


def tls_check(address):
    return [*diagnosis.check_route(address)][-1]


def test_only_a_certificate_of_the_federation_gets_in(group, tmp_path):
    assert greets(group) == Done()
    foreign = Enrolled(tmp_path / "foreign").folder / "lab-a"
    for certificate in (None, foreign / "tls.pem", group.folder / "broker/tls.pem"):
        assert (
            "refuses this certificate"
            in tls_check(group.address("lab-a", certificate=certificate)).fix
        )
    assert "ca_file" in tls_check(group.address("lab-a", ca_file=foreign / "ca.pem")).fix
    by_number = group.address("lab-a", url=f"mqtts://127.0.0.1:{group.port}")
    assert "host name" in tls_check(by_number).fix
    (child,) = psutil.Process(group.process.pid).children()
    assert child.uids().effective != 0


def test_certificates_pass_strict_verification(group):
    context = group.address("lab-a").tls()
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with context.wrap_socket(group.address("lab-a").connect(5), server_hostname="localhost") as tls:
        assert tls.getpeercert()["subject"] == ((("commonName", "broker"),),)


def test_a_site_reads_and_writes_only_its_own_and_evicts_nobody(group):
    with (
        plain_client(group.address("coordinator"), "#", "coordinator") as (coordinator, at_role),
        plain_client(group.address("lab-b"), "#") as (_, at_other),
        plain_client(group.address("lab-a"), "#", "coordinator") as (site, at_site),
    ):
        for topic in ("coordinator/lab-b", "lab-b/coordinator", "lab-b/lab-a", "coordinator/lab-a"):
            site.publish(f"fededauth/test/{topic}", b"x")
        wait_for(lambda: at_role, 10)
        for topic in ("lab-b/authenticator", "lab-b/coordinator", "lab-a/coordinator"):
            coordinator.publish(f"fededauth/test/{topic}", b"y")
        wait_for(lambda: at_site and at_other, 10)
    assert at_role == [("fededauth/test/coordinator/lab-a", b"x")]
    assert at_other == [("fededauth/test/lab-b/coordinator", b"y")]
    assert at_site == [("fededauth/test/lab-a/coordinator", b"y")]
    assert (group.folder / "broker/mosquitto.log").read_text().count("as coordinator") == 1


def test_a_revoked_site_is_put_off_the_broker_and_others_stay(group):
    with open_register(group.operator) as register:
        register.revoke("lab-b", "It left", roll_back=False)
    Party(group.folder / "broker").take(register.party.bulletin())
    assert b"is listening" in group.process.stderr.readline()
    assert "revoked" in tls_check(group.address("lab-b")).detail
    assert greets(group) == Done()


def test_a_new_authority_needs_no_new_founding(group):
    with open_register(group.operator) as register:
        register.replace_authority(397, "localhost")
    old = group.folder / "old.pem"
    old.write_bytes((group.folder / "lab-a/tls.pem").read_bytes())
    group.install_all(register)
    wait_for(lambda: tls_check(group.address("lab-a")).result == "ok", 20)
    assert greets(group) == Done()
    assert tls_check(group.address("lab-a", certificate=old)).result == "failed"


def test_parties_follow_rotated_keys_over_the_broker(group):
    for name in ("coordinator", "authenticator"):
        request = make_request(group.folder / name, name, rotate=True)
        admission = group.grant(request).verify()
        if name == "coordinator":
            install(group.folder / name, admission)
    with open_register(group.operator) as register:
        register.rotate()
    # The coordinator is two epochs behind the operator, and the site one behind that.
    assert greets(group, "operator") == Done()
    Party(group.folder / "coordinator").take(register.party.bulletin())
    assert greets(group) == Done()
    assert Party(group.folder / "lab-a").trust == register.trust
    assert register.trust.epoch == 4


def test_it_comes_back_from_either_kill(tmp_path):
    group = Enrolled(tmp_path)
    with running(group) as first:
        psutil.Process(first.pid).children()[0].kill()
        assert b"started again" in first.stderr.readline()
        assert b"is listening" in first.stderr.readline()
        assert (
            "Another process"
            in fededauth("broker", "run", "-c", tmp_path / "b.toml", expect=2).stderr
        )
        first.kill()
        first.wait()
        with running(group):
            assert greets(group) == Done()


def test_an_http_connect_proxy(group):
    requests, port = [], mosquitto.free_port()

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n"))
        back, forth = await asyncio.open_connection("127.0.0.1", group.port)
        writer.write(b"HTTP/1.1 200 Connected\r\n\r\n")
        await asyncio.gather(copy(reader, forth), copy(back, writer))

    site = group.endpoint("lab-a", proxy=f"http://lab:p%40ss@127.0.0.1:{port}")
    coordinator, data = group.endpoint("coordinator"), os.urandom(2_000_000)

    async def script():
        proxy = await asyncio.start_server(tunnel, "127.0.0.1", port)
        await site.ask("coordinator", Hello(), Done)
        with site.blobs.offer(data) as offer:
            fetched = await coordinator.blobs.fetch("lab-a", offer.to("coordinator"), len(data))
        proxy.close()
        return fetched

    assert play(script(), site, coordinator) == data
    assert requests[0].startswith(f"CONNECT localhost:{group.port} ".encode())
    assert b64encode(b"lab:p@ss") in requests[0]


def test_any_address_but_loopback_needs_tls(tmp_path):
    config = write_config(tmp_path / "b.toml", {"state": "b", "host": "192.0.2.1"})
    assert "needs TLS" in fededauth("broker", "run", "-c", config, expect=2).stderr
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        ("", ["mqtt ok", "acl warning", "packet size ok"]),
        ("max_packet_size 50000\n", ["mqtt ok", "acl warning", "packet size failed"]),
        ("acl_file mosquitto.acl\n", ["mqtt ok", "acl failed"]),
        ("allow_anonymous false\n", ["mqtt failed"]),
    ],
)
def test_doctor_finds_what_a_broker_hides(federation, tmp_path, monkeypatch, settings, found):
    monkeypatch.setattr(diagnosis, "ECHO_SECONDS", 2)
    (tmp_path / "mosquitto.acl").write_text("topic read #\n")
    port = mosquitto.free_port()
    process = mosquitto.start_mosquitto(tmp_path, port, "allow_anonymous true\n" + settings)
    try:
        address = BrokerAddress(url=f"mqtt://127.0.0.1:{port}")
        checks = diagnosis.check_session(federation.party("lab-a"), address)
    finally:
        mosquitto.stop(process)
    assert [f"{check.name} {check.result}" for check in checks] == found
    assert all(check.fix for check in checks if check.result != "ok")


def test_doctor_names_a_closed_port_and_an_unknown_host(monkeypatch):
    address = BrokerAddress(url=f"mqtt://127.0.0.1:{mosquitto.free_port()}")
    assert (tls_check(address).name, tls_check(address).result) == ("tcp", "failed")

    def unknown(*_):
        raise socket.gaierror("Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert (tls_check(address).name, tls_check(address).result) == ("dns", "failed")


def test_doctor_names_a_wrong_clock_and_a_silent_role(federation, broker, monkeypatch):
    monkeypatch.setattr(diagnosis, "ECHO_SECONDS", 1.5)

    async def an_hour_ahead(*_):
        return Pong(time.time() + 3600)

    peers = asyncio.to_thread(list, diagnosis.check_peers(federation.party("lab-a"), broker))
    checks = play(peers, federation.endpoint("coordinator", broker, an_hour_ahead))
    assert [(check.name, check.result) for check in checks] == [
        ("authenticator", "failed"),
        ("coordinator", "ok"),
        ("clock", "failed"),
    ]
