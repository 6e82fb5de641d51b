"""A party's place on the broker: requests with replies, and blobs, all in signed envelopes.

The broker may drop, repeat and reorder. So a request is repeated until it is answered, a repeat
gets the first answer again, and a reply counts only for the fresh id that it answers.
"""

import asyncio
import logging
import math
import random
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Set
from pathlib import Path
from typing import NoReturn

from fededauth_broker.address import BrokerAddress
from fededauth_broker.courier import Courier
from fededauth_broker.link import Link
from fededauth_broker.tasks import race
from fededauth_protocol.envelope import OtherEpochError
from fededauth_protocol.errors import InputError, PeerError, is_storage_fault
from fededauth_protocol.flood import BYTES_PER_TOKEN, LETTER_COST, Floodgate
from fededauth_protocol.messages import Content, Denied, Gone, Letter, Message, Transfer
from fededauth_protocol.names import ROLES
from fededauth_protocol.party import Party
from fededauth_protocol.signed import Signed

log = logging.getLogger(__name__)

FIRST_REPEAT = 1.0
MAX_REPEAT = 5.0
MAX_REQUESTS_IN_HAND = 4
"""For each peer. Further requests are dropped, and so come again later."""
_REMEMBERED_REPLIES = 16
_STRANGERS = "(not on the roster)"

Handler = Callable[[str, Content], Awaitable[Content]]
"""Answers a peer's request. A `PeerError` that it raises goes back as `Denied`."""


class Endpoint:
    def __init__(self, party: Party, address: BrokerAddress, spool: Path, handler: Handler) -> None:
        self._party, self._handler, self._name = party, handler, party.name
        self.link = Link(address, self._name, [party.envelopes.inbox()], self._receive)
        self.blobs = Courier(self._send, self.link.drained, spool)
        self.dropped: Counter[str] = Counter()
        self._awaited: dict[tuple[str, bytes], asyncio.Future[Content]] = {}
        self._in_hand: defaultdict[str, dict[bytes, asyncio.Task[None]]] = defaultdict(dict)
        self._replies: defaultdict[str, dict[bytes, Letter]] = defaultdict(dict)
        self._told: dict[str, tuple[int, float]] = {}
        self._floodgate, self._flooded = Floodgate(), asyncio.Event()
        self._faults: asyncio.Queue[BaseException] = asyncio.Queue()

    @property
    def muted(self) -> Set[str]:
        return self._floodgate.muted(time.monotonic())

    def fail(self, error: BaseException) -> None:
        """Makes `run` raise it."""
        self._faults.put_nowait(error)

    async def run(self) -> NoReturn:
        try:
            raise await race(
                self._faults.get(), self.link.run(), self.blobs.run(), self._shut_out_floods()
            )
        finally:
            tasks = [task for of_peer in self._in_hand.values() for task in of_peer.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def ask[M: Message](self, peer: str, request: Content, expected: type[M]) -> M:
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
        try:
            self.link.publish(*self._party.envelopes.wrap(peer, message))
        except PeerError as error:
            self._drop(peer, str(error))

    async def _shut_out_floods(self) -> NoReturn:
        """The broker must stop passing a flood on, or others' messages would wait behind it."""
        while True:
            await self._flooded.wait()
            envelopes, muted = self._party.envelopes, self.muted
            heard = [peer for peer in envelopes.peers if peer not in muted] if muted else ["+"]
            self.link.listen([*map(envelopes.inbox, heard)])
            if not muted:
                self._flooded.clear()
            await asyncio.sleep(0.5)

    def _receive(self, topic: str, payload: bytes) -> None:
        sender = topic.rpartition("/")[2]
        account = sender if sender in self._party.envelopes.peers else _STRANGERS
        if account in self.muted:
            return
        cost = 1 + len(payload) / BYTES_PER_TOKEN
        try:
            _, message = self._party.envelopes.unwrap(topic, payload)
            if isinstance(message, Signed):
                self._party.amend(message)
                log.info("%s has followed the federation to its next epoch", self._name)
            elif not isinstance(message, Letter):
                cost *= not self.blobs.receive(sender, message)
            elif message.part == "request":
                cost += LETTER_COST
                self._take_request(sender, message)
            elif (answered := self._awaited.get((sender, message.id))) and not answered.done():
                answered.set_result(message.content)
        except OtherEpochError as error:
            self._close_gap(sender, error.epoch)
        except PeerError as error:
            self._drop(topic, str(error))
        except (OSError, InputError) as error:
            self.fail(error)
        if account not in ROLES:
            self._floodgate.charge(account, cost, time.monotonic())
            if account in self.muted:
                log.warning("%s sent too much, and is ignored for a minute", account)
                self._flooded.set()

    def _close_gap(self, peer: str, theirs: int) -> None:
        """One who is behind gets the next amendment. One who is ahead gets cause to send it."""
        epoch, moment = self._told.get(peer, (0, -math.inf))
        if theirs == epoch and time.monotonic() < moment + FIRST_REPEAT / 2:
            return
        self._told[peer] = theirs, time.monotonic()
        if theirs < self._party.trust.epoch:
            self.link.publish(*self._party.envelopes.notice(peer, theirs))
        else:
            self._send(peer, Gone(bytes(16)))

    def _drop(self, topic: str, reason: str) -> None:
        reason = reason if len(self.dropped) < 1000 or reason in self.dropped else "other"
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
        except Exception as error:  # Whatever one peer sets off, the others must still be served.
            if is_storage_fault(error):
                self.fail(error)
                return
            log.exception("%s failed on a request from %s", self._name, sender)
            content = Denied("internal error")
        finally:
            del self._in_hand[sender][request.id]
        replies = self._replies[sender]
        replies[request.id] = Letter(request.id, "reply", content)
        if len(replies) > _REMEMBERED_REPLIES:
            del replies[next(iter(replies))]
        self._send(sender, replies[request.id])
