"""Answers what comes to the coordinator, and knows who may take part."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack

from fededauth_broker.station import Station
from fededauth_coordinator import history
from fededauth_coordinator.conduct import suspended
from fededauth_coordinator.config import CoordinatorConfig
from fededauth_coordinator.ledger import Ledger
from fededauth_coordinator.membership import Membership
from fededauth_coordinator.round import Round
from fededauth_models.deltas import check_delta, delta_bytes
from fededauth_protocol.blobs import Offer
from fededauth_protocol.errors import PeerError
from fededauth_protocol.lists import Roster, kind_of, title_of
from fededauth_protocol.messages import (
    Content,
    Decline,
    Delivery,
    Done,
    Inquiry,
    Join,
    Status,
    Update,
    Welcome,
)
from fededauth_protocol.names import OPERATOR, Digest, date_of
from fededauth_protocol.release import read_release
from fededauth_protocol.signed import Signed
from fededauth_protocol.tensors import Tensors, unpack

log = logging.getLogger(__name__)


class Desk:
    def __init__(
        self, config: CoordinatorConfig, ledger: Ledger, describe: Callable[[], Status]
    ) -> None:
        self._ledger, self._party = ledger, ledger.party
        self.membership = Membership(self._party.trust, {}, ledger.serials(), ledger.last_turns())
        self.station = Station(
            self._party, config.broker, config.monitoring, self._answer, describe, self._take_lists
        )
        self.round: Round | None = None
        self._weights: Tensors = {}
        self.spool = ledger.spool / "updates"
        self.changed = asyncio.Event()
        """Set when a site has joined or answered in the round, or a list has come."""
        self._offers = ExitStack()
        self._release: tuple[Signed, Offer] | None = None
        self._withdrawn: tuple[Digest, ...] = ()
        self._holds: dict[str, Digest | None] = {}
        self.contacts: dict[str, float] = {}
        """When each site last spoke, until that is written down."""
        self._take_lists()
        self.offer_release()

    def open(self, round_: Round, weights: Tensors) -> None:
        self.round, self._weights = round_, weights
        self.spool.mkdir(exist_ok=True)

    def present(self) -> list[str]:
        """The records are read afresh, because another process may have reinstated a site."""
        self.membership.suspended = suspended(self._ledger.suspicions())
        return self.membership.present(time.time())

    def obstacle(self, now: float) -> str | None:
        """Why nothing may be counted. Without a current list, a revocation could go unseen."""
        self.station.refresh()
        lists, taken = self._party.lists, self._ledger.table("lists")
        for signer in self._party.trust.list_signers:
            held, title, remedy = lists.get(signer), title_of(signer), kind_of(signer).REMEDY
            if held is None or held.serial < taken.get(signer, 0):
                return f"there is no current {title}. {remedy}"
            if not now < held.expires:
                return f"{title} {held.serial} went stale on {date_of(held.expires)}. {remedy}"
        return None

    def offer_release(self) -> None:
        self._offers.close()
        self._release, self._withdrawn = None, self._ledger.withdrawn_models()
        if folder := history.latest_release(self._party.folder):
            record, _, model = read_release(folder, self._party.trust)
            offer = self._offers.enter_context(self.station.endpoint.blobs.offer(model))
            self._release = record, offer

    def lacking_release(self) -> list[str]:
        digest = self._release[1].digest if self._release else None
        return [site for site in self.present() if self._holds.get(site) != digest]

    def refuse(self, site: str, what: str, reason: str) -> None:
        number = self.round.number if self.round else 0
        about = {"site": site, "round": number}
        log.warning("Round %d: refused %s of %s: %s", number, what, site, reason, extra=about)
        self._ledger.add_refusal(site, number, reason)

    def _take_lists(self) -> None:
        ledger, party, roster = self._ledger, self._party, self._party.held(Roster)
        for signer, held in party.lists.items():
            if held.serial > ledger.table("lists").get(signer, 0):
                ledger.take_list(signer, held)
        barred = self.membership.follow(
            party.trust,
            roster.sites if roster else {},
            ledger.table("revoked_sites"),
            ledger.table("revoked_tags"),
            time.time(),
        )
        for site, reason in barred.items():
            log.warning("%s no longer counts: %s", site, reason, extra={"site": site})
            if self._release:
                self._release[1].recipients.discard(site)
            if self.round:
                self.round.excuse(site, self.round.number)
        self.changed.set()

    async def _answer(self, sender: str, request: Content) -> Content:
        if sender == OPERATOR and isinstance(request, Inquiry) and request.site:
            return history.influence(self._party.folder, request.site)
        if isinstance(request, Join):
            return self._welcome(sender, request)
        try:
            match request:
                case Update():
                    await self._take(sender, request)
                case Decline() if self.round:
                    if sender in self.round.awaited:
                        log.warning(
                            "%s declined round %d: %r", sender, request.round, request.reason
                        )
                    self.round.excuse(sender, request.round)
                case _:
                    raise PeerError("not a request for the coordinator")
        except PeerError as error:
            self.refuse(sender, f"the {type(request).__name__.lower()}", str(error))
            raise
        finally:
            self.changed.set()
        return Done()

    def _welcome(self, site: str, join: Join) -> Welcome:
        self.changed.set()
        self.contacts[site] = now = time.time()
        try:
            tag = self.membership.join(site, join.tag, now)
            assert join.tag
            self._ledger.add_tag(tag, join.tag)
            if site in self.membership.suspended:
                raise PeerError(
                    "the site is suspended. Ask the coordinator's staff to reinstate it"
                )
        except PeerError as error:
            if self.membership.refused.get(site) != str(error):  # A site asks again and again.
                self.refuse(site, "the join", str(error))
            self.membership.refused[site] = str(error)
            raise
        self.membership.refused.pop(site, None)
        self._holds[site] = join.release
        release = self._release and Delivery(self._release[0], self._release[1].to(site))
        return Welcome(self._ledger.head(), release, self._withdrawn)

    async def _take(self, site: str, update: Update) -> None:
        round_, weights = self.round, self._weights
        if round_ is None:
            raise PeerError(f"for round {update.round}, which is not open")
        try:
            round_.admit(site, update, time.time())
            precision = round_.cohort[site].precision
            async with asyncio.timeout(round_.deadline - time.time()):
                data = await self.station.endpoint.blobs.fetch(
                    site, update.delta, delta_bytes(weights, precision)
                )
            check_delta(unpack(data), weights, precision)
            round_.admit(site, update, time.time())
            file = self.spool / secrets.token_hex(8)
            file.write_bytes(data)
            round_.accept(site, update, file, time.time())
        except TimeoutError:
            raise PeerError("after the deadline") from None
        except PeerError:
            round_.excuse(site, update.round)
            raise
