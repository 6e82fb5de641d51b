"""Try the way to the broker one layer at a time, and name the first that fails."""

import asyncio
import secrets
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from fededauth_broker import tasks
from fededauth_broker.address import BrokerAddress
from fededauth_broker.endpoint import Endpoint
from fededauth_broker.link import Link
from fededauth_broker.visit import CONNECT_SECONDS, ask_each
from fededauth_protocol.envelope import MAX_PACKET_BYTES, MAX_PAYLOAD_BYTES
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.messages import Ping, Pong
from fededauth_protocol.names import AUTHENTICATORS, COORDINATOR
from fededauth_protocol.party import Party

Result = Literal["ok", "warning", "failed"]

MAX_CLOCK_ERROR = 120.0
ECHO_SECONDS = 5.0
_SLOW_ECHO_SECONDS = 30.0


@dataclass(frozen=True)
class Check:
    name: str
    result: Result
    detail: str
    fix: str = ""


def check_route(address: BrokerAddress) -> Iterator[Check]:
    """Up to TLS. It opens no MQTT session, so it can run beside the daemon."""
    first_hop = address.proxy_parts.hostname if address.proxy else address.host
    try:
        found = socket.getaddrinfo(first_hop, None)[0][4][0]
    except OSError as error:
        fix = "Check the spelling in the config. If only a proxy can see out, set [broker] proxy."
        yield Check("dns", "failed", f"{first_hop}: {error}", fix)
        return
    yield Check("dns", "ok", f"{first_hop} is {found}")
    try:
        connection = address.connect(CONNECT_SECONDS)
    except OSError as error:
        fix = (
            "Check the proxy's address and password, and that it allows CONNECT to this port."
            if address.proxy
            else "Start the broker, or have the firewall allow this port. Port 443 and "
            "[broker] proxy get through most."
        )
        yield Check("tcp", "failed", f"{address}: {error}", fix)
        return
    with connection:
        yield Check("tcp", "ok", f"{address} answers")
        yield _check_tls(address, connection)


def _check_tls(address: BrokerAddress, connection: socket.socket) -> Check:
    try:
        if (context := address.tls()) is None:
            return Check("tls", "ok", "not needed on loopback")
        with context.wrap_socket(connection, server_hostname=address.host) as secured:
            version = secured.version()
            secured.settimeout(1)
            with suppress(TimeoutError):  # Under TLS 1.3, a refusal comes after the handshake.
                if not secured.recv(1):
                    raise ssl.SSLError("the broker closed the connection")
    except InputError as error:
        return Check("tls", "failed", str(error), "Install the grant again.")
    except ssl.SSLCertVerificationError as error:
        return Check("tls", "failed", error.verify_message, _verification_fix(error.verify_message))
    except OSError as error:
        fix = (
            "The broker refuses this certificate: it is missing, expired, revoked or from "
            "another authority. Ask for a new one with `fededauth enrol request`."
        )
        if "CERTIFICATE_REVOKED" in str(error):
            fix = "Install your latest grant. If you have, ask the operator why it is revoked."
        if "WRONG_VERSION" in str(error) or isinstance(error, ssl.SSLEOFError | TimeoutError):
            fix = "Check that this port is the broker's TLS port."
        return Check("tls", "failed", str(error), fix)
    return Check("tls", "ok", f"{version}, and the broker's certificate holds")


def _verification_fix(message: str) -> str:
    if "mismatch" in message:
        return "Use the host name that the broker's certificate was issued for."
    if "expired" in message or "not yet valid" in message:
        return "Set this machine's clock. If it is right, the broker needs a new certificate."
    return (
        "Set [broker] ca_file to the authority in the grant. If a firewall opens TLS, have it "
        "exempt the broker."
    )


def check_session(party: Party, address: BrokerAddress) -> list[Check]:
    """A broker acknowledges what it then drops, so only a message that comes back is proof."""
    inbox, own = party.envelopes.inbox, party.name
    heard: set[bytes] = set()
    link = Link(address, own, [inbox()], lambda _, payload: heard.add(payload))
    link.quiet = True

    async def echoes(sender: str, size: int, seconds: float) -> bool:
        payload, give_up = secrets.token_bytes(size), time.monotonic() + seconds
        link.publish(inbox(sender), payload)
        while payload not in heard and link.connected.is_set() and time.monotonic() < give_up:
            await asyncio.sleep(0.02)
        return payload in heard

    async def examine() -> list[Check]:
        if not await link.comes_up(CONNECT_SECONDS):
            fix = "Check the user name and password in the URL, and that the port speaks MQTT."
            return [Check("mqtt", "failed", link.problem, fix)]
        checks = [Check("mqtt", "ok", "connected")]
        rights = f"Let {own} read {inbox()} and write only {party.envelopes.outbox()}."
        if not await echoes(own, 16, ECHO_SECONDS):
            return [*checks, Check("acl", "failed", "a message to itself is dropped", rights)]
        if await echoes("someone-else", 16, 1):
            checks.append(Check("acl", "warning", f"{own} can write under other names", rights))
        else:
            checks.append(Check("acl", "ok", f"{own} can write under its own name only"))
        await link.comes_up(CONNECT_SECONDS)  # Some brokers hang up on a denied message.
        if await echoes(own, MAX_PAYLOAD_BYTES, _SLOW_ECHO_SECONDS):
            return [*checks, Check("packet size", "ok", "the largest message passes")]
        fix = f"Let the broker take packets of {MAX_PACKET_BYTES:,} bytes."
        return [*checks, Check("packet size", "failed", "the largest message is dropped", fix)]

    return tasks.run(tasks.race(examine(), link.run()))


def check_peers(party: Party, address: BrokerAddress) -> Iterator[Check]:
    async def clock_error(endpoint: Endpoint, peer: str) -> float:
        return (await endpoint.ask(peer, Ping(), Pong)).time - time.time()

    peers = [peer for peer in party.trust.daemons if peer in party.envelopes.peers]
    peers = [COORDINATOR] if party.name in AUTHENTICATORS else peers
    errors = []
    for peer, answer in ask_each(party, address, peers, clock_error, 2 * ECHO_SECONDS).items():
        if isinstance(answer, PeerError):
            fix = (
                f"Check that it runs, that it has the current roster (the operator runs "
                f"`fededauth federation publish`), and that {party.name} may write "
                f"{party.envelopes.outbox(peer)}."
            )
            yield Check(peer, "failed", str(answer), fix)
        else:
            yield Check(peer, "ok", "it answers")
            errors.append((abs(answer), peer))
    if errors:
        error, peer = max(errors)
        detail = f"{error:.0f} s from the {peer}'s"
        if error > MAX_CLOCK_ERROR:
            yield Check("clock", "failed", detail, "Switch on network time on both machines.")
        else:
            yield Check("clock", "ok", detail)
