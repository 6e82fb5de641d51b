"""The agent's dealings with the authenticator: get a tag, and keep it fresh."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import NoReturn

from fededauth_agent.config import AgentConfig
from fededauth_agent.jobs import Embed
from fededauth_agent.ledger import Ledger
from fededauth_agent.workbench import Workbench
from fededauth_broker.endpoint import Endpoint
from fededauth_broker.tasks import wait_at_most
from fededauth_models.folders import read_folder
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.messages import Decision, Hello, Submission, Terms
from fededauth_protocol.names import Digest
from fededauth_protocol.party import Party
from fededauth_protocol.signed import Signed
from fededauth_protocol.tags import RENEW_AFTER, Refusal, Tag, verify_tag

log = logging.getLogger(__name__)

RECHECK_SECONDS = 600.0
REFUSED_RECHECK_SECONDS = 60.0
"""Sooner, because an auditor may approve the site."""


class Screening:
    def __init__(
        self,
        config: AgentConfig,
        party: Party,
        ledger: Ledger,
        bench: Workbench,
        endpoint: Endpoint,
    ) -> None:
        self._config, self._party = config, party
        self._authenticator = party.trust.authenticator_of(party.name).name
        self._ledger, self._bench, self._endpoint = ledger, bench, endpoint
        self._dataset = ledger.add_dataset(read_folder(config.images, party.trust.subject))
        self._scanned = time.monotonic()
        self._refusal: Refusal | None = None
        self.activity: str | None = "Waiting for the authenticator"
        self.problem: str | None = None
        self.decided, self.tagged, self.recheck = asyncio.Event(), asyncio.Event(), asyncio.Event()
        if self.held_tag():
            self.tagged.set()

    def held_tag(self) -> tuple[Signed, Tag] | None:
        """It may be for an earlier snapshot, which then stays the one that is trained on.

        Whether it has expired is for the coordinator to say: this machine's clock may be wrong.
        """
        with suppress(PeerError):
            if signed := self._ledger.latest_tag():
                return signed, self._verify(signed)
        return None

    def _verify(self, signed: Signed) -> Tag:
        return verify_tag(signed, self._party.trust, self._party.keys.identity, now=0)

    async def run(self) -> NoReturn:
        retry, interval = 1.0, 3600 * self._config.rescan_hours
        while True:
            self.recheck.clear()
            if time.monotonic() >= self._scanned + interval:
                await self._rescan()
            try:
                pause, retry = await self._check(), 1.0
                self.decided.set()
            except PeerError as error:
                log.warning(
                    "%s: screening failed, and will be retried: %s", self._party.name, error
                )
                self.problem = f"Screening failed: {error}"
                pause, retry = retry, min(2 * retry, RECHECK_SECONDS)
            self.activity = None
            await wait_at_most(
                self.recheck, min(pause, self._scanned + interval - time.monotonic())
            )

    async def _rescan(self) -> None:
        self._scanned = time.monotonic()
        try:
            subject = self._party.trust.subject
            images = await asyncio.to_thread(read_folder, self._config.images, subject)
        except InputError as error:
            log.error("%s goes on with the photos that it read before. %s", self._party.name, error)
        else:
            self._dataset = self._ledger.add_dataset(images)

    async def _check(self) -> float:
        """Returns how long to wait before the next check."""
        terms = await self._endpoint.ask(self._authenticator, Hello(), Terms)
        self._ledger.witness(terms.head, self._party.trust)
        wanted = (self._dataset, terms.encoder.digest, terms.golden_set, terms.policy)
        held = self.held_tag()
        tag: Tag | None = held[1] if held else None
        if not (
            tag
            and (tag.dataset, tag.encoder, tag.golden_set, tag.policy) == wanted
            and tag.serial > terms.revoked
            and _renewal(tag) > terms.time
        ):
            tag = self._accept(await self._submit(terms))
        if tag is None:
            return REFUSED_RECHECK_SECONDS
        self.problem = None
        return min(max(_renewal(tag) - terms.time, 1.0), RECHECK_SECONDS)

    async def _submit(self, terms: Terms) -> Decision:
        encoder = terms.encoder.digest
        require_pinned(encoder, self._config.approved_encoder or self._ledger.pinned_encoder())
        embedded = self._ledger.embedded(encoder)
        if embedded is None or embedded[0] != self._dataset:
            self.activity = "Embedding the photos"
            await self._bench.download(self._endpoint.blobs, self._authenticator, terms.encoder)
            await self._embed(encoder, embedded)
            embedded = self._ledger.embedded(encoder)
            assert embedded
        self.activity = "Being screened"
        with self._endpoint.blobs.offer(self._ledger.blobs.get(embedded[1])) as offer:
            submission = Submission(self._dataset, encoder, offer.to(self._authenticator))
            return await self._endpoint.ask(self._authenticator, submission, Decision)

    async def _embed(self, encoder: Digest, embedded: tuple[Digest, Digest] | None) -> None:
        path = self._ledger.blobs.require
        earlier = embedded and (path(embedded[0]), path(embedded[1]))
        job = Embed(encoder, self._party.trust.image_size, path(self._dataset), earlier)
        self._ledger.add_embeddings(self._dataset, encoder, await self._bench.do(job))

    def _accept(self, decision: Decision) -> Tag | None:
        answer: Tag | Refusal
        if decision.verified:
            answer = self._verify(decision.document)
        else:
            answer = decision.document.verify(self._party.trust.roles[self._authenticator], Refusal)
        if (answer.site, answer.dataset) != (self._party.name, self._dataset):
            raise PeerError("the decision is on other images")
        self._ledger.add_decision(decision)
        if isinstance(answer, Refusal):
            if answer != self._refusal:
                log.warning("%s was refused (%s): %r", answer.site, answer.verdict, answer.reason)
            self._refusal = answer
            self.problem = f"The photos were refused ({answer.verdict}): {answer.reason!r}"
            return None
        log.info("%s has a tag for %d images", answer.site, sum(answer.class_counts))
        self.tagged.set()
        return answer


def require_pinned(encoder: Digest, pinned: Digest | None) -> None:
    if pinned and encoder != pinned:
        raise InputError(
            f"The authenticator offers the encoder {encoder}, but this site has pinned {pinned}. "
            "An encoder decides what leaves the lab. If you trust the new one, put "
            f'approved_encoder = "{encoder}" in the config.'
        )


def _renewal(tag: Tag) -> float:
    return tag.issued + RENEW_AFTER * (tag.expires - tag.issued)
