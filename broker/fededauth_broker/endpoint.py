"""A party's place on the broker: requests with replies, and blobs, all in signed envelopes.

The broker may drop, repeat and reorder. So a request is repeated until it is answered, a repeat
gets the first answer again, and a reply counts only for the fresh id that it answers.
"""

import asyncio
import logging
import random
import secrets
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn, TypeVar

from fededauth_broker.address import BrokerAddress
from fededauth_broker.courier import Courier
from fededauth_broker.link import Link
from fededauth_broker.tasks import race
from fededauth_protocol.envelope import Envelopes
from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import Content, Denied, Letter, Message, Transfer

log = logging.getLogger(__name__)

FIRST_REPEAT = 1.0
MAX_REPEAT = 5.0
MAX_REQUESTS_IN_HAND = 4
"""For each peer. Further requests are dropped, and so come again later."""
_REMEMBERED_REPLIES = 16

Handler = Callable[[str, Content], Awaitable[Content]]
"""Answers a peer's request. A `PeerError` that it raises goes back as `Denied`."""
M = TypeVar("M", bound=Message)


class Endpoint:
    def __init__(
        self, envelopes: Envelopes, address: BrokerAddress, spool: Path, handler: Handler
    ) -> None:
        self._envelopes, self._handler = envelopes, handler
        self._name = envelopes.keys.name
        self.link = Link(address, self._name, envelopes.subscription, self._receive)
        self.blobs = Courier(self._send, spool)
        self.dropped: Counter[str] = Counter()
        self._awaited: dict[tuple[str, bytes], asyncio.Future[Content]] = {}
        self._in_hand: defaultdict[str, dict[bytes, asyncio.Task[None]]] = defaultdict(dict)
        self._replies: defaultdict[str, dict[bytes, Letter]] = defaultdict(dict)

    async def run(self) -> NoReturn:
        try:
            await race(self.link.run(), self.blobs.run())
        finally:
            tasks = [task for of_peer in self._in_hand.values() for task in of_peer.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def ask(self, peer: str, request: Content, expected: type[M]) -> M:
        """Repeat the request until the peer replies. The caller sets the deadline, if any."""
        letter = Letter(secrets.token_bytes(16), "request", request)
        answered: asyncio.Future[Content] = asyncio.get_running_loop().create_future()
        self._awaited[peer, letter.id] = answered
        pause = FIRST_REPEAT
        try:
            while not answered.done():
                await self.link.connected.wait()
                self._send(peer, letter)
                await asyncio.wait([answered], timeout=pause * random.uniform(0.75, 1.25))
                pause = min(2 * pause, MAX_REPEAT)
        finally:
            del self._awaited[peer, letter.id]
        reply = answered.result()
        if isinstance(reply, expected):
            return reply
        if isinstance(reply, Denied):
            raise PeerError(f"{peer} denied it: {reply.reason!r}")
        raise PeerError(f"{peer} replied with {type(reply).__name__}, not {expected.__name__}")

    def _send(self, peer: str, message: Letter | Transfer) -> None:
        self.link.publish(*self._envelopes.wrap(peer, message))

    def _receive(self, topic: str, payload: bytes) -> None:
        try:
            sender, message = self._envelopes.unwrap(topic, payload)
            if not isinstance(message, Letter):
                self.blobs.receive(sender, message)
            elif message.part == "request":
                self._take_request(sender, message)
            elif (answered := self._awaited.get((sender, message.id))) and not answered.done():
                answered.set_result(message.content)
        except PeerError as error:
            self._drop(topic, str(error))

    def _drop(self, topic: str, reason: str) -> None:
        self.dropped[reason] += 1
        count = self.dropped[reason]
        if count.bit_count() == 1:  # Ever more rarely, so that a flood cannot fill the log.
            log.warning(
                "%s dropped a message on %r: %s (%d so far)", self._name, topic[:200], reason, count
            )

    def _take_request(self, sender: str, request: Letter) -> None:
        in_hand = self._in_hand[sender]
        if reply := self._replies[sender].get(request.id):
            self._send(sender, reply)
        elif request.id not in in_hand and len(in_hand) < MAX_REQUESTS_IN_HAND:
            in_hand[request.id] = asyncio.create_task(self._answer(sender, request))

    async def _answer(self, sender: str, request: Letter) -> None:
        try:
            content = await self._handler(sender, request.content)
        except PeerError as error:
            content = Denied(str(error)[:500])
        except Exception:  # Whatever one peer's request sets off, the others must still be served.
            log.exception("%s failed on a request from %s", self._name, sender)
            content = Denied("internal error")
        finally:
            del self._in_hand[sender][request.id]
        replies = self._replies[sender]
        replies[request.id] = Letter(request.id, "reply", content)
        if len(replies) > _REMEMBERED_REPLIES:
            del replies[next(iter(replies))]
        try:
            self._send(sender, replies[request.id])
        except PeerError as error:
            self._drop(sender, str(error))
