"""The one paho adapter: an MQTT connection on an asyncio loop, which reconnects by itself.

Everything goes at QoS 0 in a clean session. A broker's acknowledgement proves nothing, so the
layer above repeats what gets no reply, and no state lives in the broker.
"""

import asyncio
import logging
import random
import secrets
import socket
import ssl
import time
from collections.abc import Callable, Sequence, Set
from typing import Any, NoReturn, cast
from urllib.parse import unquote

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from fededauth_broker.address import BrokerAddress
from fededauth_broker.tasks import wait_at_most
from fededauth_protocol.envelope import MAX_PACKET_BYTES
from fededauth_protocol.errors import InputError

log = logging.getLogger(__name__)

KEEPALIVE = 30
_CONNACK_SECONDS = 15
_MAX_BACKOFF = 15.0
_TOPICS_PER_PACKET = 200
_VERSIONS = (MQTTProtocolVersion.MQTTv5, MQTTProtocolVersion.MQTTv311)


class Link:
    def __init__(
        self,
        address: BrokerAddress,
        name: str,
        topics: Sequence[str],
        on_message: Callable[[str, bytes], None],
    ) -> None:
        self.address, self._name, self.topics = address, name, set(topics)
        self.on_message = on_message
        address.tls()  # Names a faulty file at once. Each connection reads the files afresh.
        self.problem = "connecting"
        self.quiet = False
        self._failures = 0
        self.drained = asyncio.Event()
        """Set while nothing is waiting to be written."""
        self.drained.set()
        self._session: _Session | None = None
        self.connected = asyncio.Event()
        """Set while messages to this party can arrive."""
        self.bytes_sent = self.bytes_received = 0

    def publish(self, topic: str, payload: bytes) -> None:
        """Send if connected, and otherwise drop."""
        if self._session and self.connected.is_set():
            self.bytes_sent += len(topic) + len(payload)
            self._session.publish(topic, payload)

    def listen(self, topics: Sequence[str]) -> None:
        old, self.topics = self.topics, set(topics)
        if self._session and self._session.accepted:
            self._session.subscribe(self.topics - old, old - self.topics)

    async def comes_up(self, seconds: float) -> bool:
        """For a command, which does not wait for a broker that is refusing."""
        give_up = time.monotonic() + seconds
        while self._failures < 2 * len(_VERSIONS) and time.monotonic() < give_up:
            if await wait_at_most(self.connected, 0.05):
                return True
        return False

    async def run(self) -> NoReturn:
        version, backoff, last_problem = 0, 0.1, ""
        while True:
            self._session = session = _Session(self, _VERSIONS[version])
            try:
                await session.run()
            except (OSError, InputError) as error:
                session.problem = str(error)
            else:
                if not session.accepted:
                    # Brokers that lack MQTT 5 refuse it in various ways, so any refusal counts.
                    version = 1 - version
            if self.connected.is_set():
                backoff, last_problem, self._failures = 0.1, "", 0
            self.connected.clear()
            self.drained.set()
            self.problem, self._failures = session.problem, self._failures + 1
            trying_older_version = version == 1 and backoff == 0.1 and not session.accepted
            if session.problem != last_problem and not (trying_older_version or self.quiet):
                last_problem = session.problem
                log.warning(
                    "%s has no connection to the broker at %s (%s); retrying",
                    *(self._name, self.address, session.problem),
                )
            await asyncio.sleep(backoff * random.uniform(0.5, 1.5))
            backoff = min(2 * backoff, _MAX_BACKOFF)


class _Session:
    """One TCP connection. paho's own loop is not used: it needs a thread, and select()."""

    def __init__(self, link: Link, version: MQTTProtocolVersion) -> None:
        self._link = link
        self._loop = asyncio.get_running_loop()
        self._closed = asyncio.Event()
        self._descriptor = -1
        self.accepted = False
        self.problem = "the connection closed"
        self._limits = None
        if version == MQTTProtocolVersion.MQTTv5:
            self._limits = Properties(PacketTypes.CONNECT)
            self._limits.MaximumPacketSize = MAX_PACKET_BYTES
        # A random id, because whoever connects with a party's id throws that party off.
        self._client = client = Client(
            CallbackAPIVersion.VERSION2,
            secrets.token_hex(11),
            protocol=version,
            reconnect_on_failure=False,
        )
        client.connect_timeout = _CONNACK_SECONDS
        if link.address.proxy:
            client.proxy_set(**link.address.proxy_options)
        if user := link.address.parts.username:
            client.username_pw_set(unquote(user), unquote(link.address.parts.password or ""))
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_message = self._on_message

    async def run(self) -> None:
        client, address = self._client, self._link.address
        if tls := address.tls():
            client.tls_set_context(tls)
        await asyncio.to_thread(
            client.connect, address.host, address.port, KEEPALIVE, properties=self._limits
        )
        connection = cast(socket.socket | None, client.socket())
        if connection is None:
            return
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._descriptor = connection.fileno()
        client.on_socket_close = lambda *_: self._close()
        self._loop.add_reader(self._descriptor, self._read)
        give_up = self._loop.time() + _CONNACK_SECONDS
        try:
            while not self._closed.is_set():
                if not self._link.connected.is_set() and self._loop.time() > give_up:
                    self.problem = "it does not answer as an MQTT broker"
                    break
                client.loop_misc()
                self._watch_writes()
                await wait_at_most(self._closed, KEEPALIVE / 10)
        finally:
            client.disconnect()
            self._close()
            connection.close()

    def publish(self, topic: str, payload: bytes) -> None:
        if not self._closed.is_set():
            self._client.publish(topic, payload)
            self._watch_writes()

    def subscribe(self, new: Set[str], old: Set[str]) -> None:
        for start in range(0, max(len(new), len(old)), _TOPICS_PER_PACKET):
            adding, dropping = (sorted(one)[start:][:_TOPICS_PER_PACKET] for one in (new, old))
            if adding:
                self._client.subscribe([(topic, 0) for topic in adding])
            if dropping:
                self._client.unsubscribe(dropping)
        self._watch_writes()

    def _read(self) -> None:
        try:
            self._client.loop_read()
            # TLS may hold decrypted bytes that the selector cannot see.
            while isinstance(tls := self._client.socket(), ssl.SSLSocket) and tls.pending():
                self._client.loop_read()
        except Exception as error:  # paho raises all sorts on a packet that it cannot parse.
            self.problem = f"it sent a malformed packet: {error!r}"
            self._close()
        self._watch_writes()

    def _write(self) -> None:
        self._client.loop_write()
        self._watch_writes()

    def _watch_writes(self) -> None:
        if self._closed.is_set():
            return
        if self._client.want_write():
            self._link.drained.clear()
            self._loop.add_writer(self._descriptor, self._write)
        else:
            self._link.drained.set()
            self._loop.remove_writer(self._descriptor)

    def _close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)

    def _on_connect(self, client: Client, _: Any, __: Any, code: ReasonCode, ___: Any) -> None:
        self.accepted = not code.is_failure
        if self.accepted:
            self.subscribe(self._link.topics, set())
        else:
            self.problem = f"it refused: {code}"

    def _on_subscribe(self, _: Any, __: Any, ___: int, codes: list[ReasonCode], ____: Any) -> None:
        if any(code.is_failure for code in codes):
            self.problem = f"it refused the subscription to {min(self._link.topics)}"
            self._close()
        else:
            self._link.connected.set()

    def _on_message(self, _: Client, __: Any, message: MQTTMessage) -> None:
        self._link.bytes_received += len(message.topic) + len(message.payload)
        self._loop.call_soon(self._link.on_message, message.topic, bytes(message.payload))
