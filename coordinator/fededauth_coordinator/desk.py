"""Answers what sites send to the coordinator: joins, updates and declines."""

import asyncio
import logging
import secrets
import time

from fededauth_broker.courier import Courier
from fededauth_coordinator.ledger import Ledger
from fededauth_coordinator.membership import Membership
from fededauth_coordinator.round import Round
from fededauth_models.deltas import check_delta, delta_bytes
from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import Content, Decline, Done, Join, Update
from fededauth_protocol.tensors import Tensors, unpack

log = logging.getLogger(__name__)


class Desk:
    blobs: Courier

    def __init__(self, membership: Membership, ledger: Ledger) -> None:
        self._membership, self._ledger = membership, ledger
        self._round: Round | None = None
        self._weights: Tensors = {}
        self.spool = ledger.spool / "updates"
        self.changed = asyncio.Event()
        """Set when a site has joined, or has answered in the round."""

    def open(self, round_: Round, weights: Tensors) -> None:
        self._round, self._weights = round_, weights
        self.spool.mkdir(exist_ok=True)

    def refuse(self, site: str, what: str, reason: str) -> None:
        number = self._round.number if self._round else 0
        log.warning("Round %d: refused %s of %s: %s", number, what, site, reason)
        self._ledger.add_refusal(site, number, reason)

    async def answer(self, site: str, request: Content) -> Content:
        try:
            match request:
                case Join():
                    tag = self._membership.join(site, request.tag, time.time())
                    with self._ledger.database:
                        self._ledger.add_tag(site, tag.serial, request.tag)
                case Update():
                    await self._take(site, request)
                case Decline() if self._round:
                    log.warning("%s declined round %d: %r", site, request.round, request.reason)
                    self._round.excuse(site, request.round)
                case _:
                    raise PeerError("not a request for the coordinator")
        except PeerError as error:
            self.refuse(site, f"the {type(request).__name__.lower()}", str(error))
            raise
        finally:
            self.changed.set()
        if isinstance(request, Join) and site in self._membership.suspended:
            raise PeerError("the site is suspended. Ask the coordinator's staff to reinstate it")
        return Done()

    async def _take(self, site: str, update: Update) -> None:
        round_, weights = self._round, self._weights
        if round_ is None:
            raise PeerError(f"for round {update.round}, which is not open")
        try:
            round_.admit(site, update, time.time())
            async with asyncio.timeout(round_.deadline - time.time()):
                data = await self.blobs.fetch(site, update.delta, delta_bytes(weights))
            check_delta(unpack(data), weights)
            round_.admit(site, update, time.time())
            file = self.spool / secrets.token_hex(8)
            file.write_bytes(data)
            round_.accept(site, update, file, time.time())
        except TimeoutError:
            raise PeerError("after the deadline") from None
        except PeerError:
            round_.excuse(site, update.round)
            raise
