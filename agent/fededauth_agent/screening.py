"""The agent's dealings with the authenticator: get a tag, and keep it fresh."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import NoReturn

from fededauth_agent.ledger import Ledger
from fededauth_agent.workbench import Workbench
from fededauth_broker.endpoint import Endpoint
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.federation import Trust
from fededauth_protocol.identity import Identity
from fededauth_protocol.messages import Decision, Hello, Submission, Terms
from fededauth_protocol.names import AUTHENTICATOR, Digest
from fededauth_protocol.signed import Signed
from fededauth_protocol.tags import RENEW_AFTER, Refusal, Tag, verify_tag
from fededauth_protocol.tensors import pack, unpack

log = logging.getLogger(__name__)

RECHECK_SECONDS = 600.0
REFUSED_RECHECK_SECONDS = 60.0
"""Sooner, because an auditor may approve the site."""


class Screening:
    def __init__(
        self,
        site: Identity,
        trust: Trust,
        dataset: Digest,
        approved_encoder: Digest | None,
        ledger: Ledger,
        bench: Workbench,
        endpoint: Endpoint,
    ) -> None:
        self._site, self._trust, self._dataset = site, trust, dataset
        self._approved_encoder = approved_encoder
        self._ledger, self._bench, self._endpoint = ledger, bench, endpoint
        self._embeddings: tuple[Digest, bytes] | None = None
        self._refusal: Refusal | None = None
        self.decided = asyncio.Event()
        self.tagged = asyncio.Event()
        if self.valid_tag():
            self.tagged.set()

    def valid_tag(self) -> tuple[Signed, Tag] | None:
        """It may be for an earlier snapshot, which then stays the one that is trained on."""
        with suppress(PeerError):
            if signed := self._ledger.latest_tag():
                return signed, verify_tag(signed, self._trust, self._site, time.time())
        return None

    async def run(self) -> NoReturn:
        retry = 1.0
        while True:
            try:
                pause, retry = await self._check(), 1.0
                self.decided.set()
            except PeerError as error:
                log.warning("%s: screening failed, and will be retried: %s", self._site.name, error)
                pause, retry = retry, min(2 * retry, RECHECK_SECONDS)
            await asyncio.sleep(pause)

    async def _check(self) -> float:
        """Returns how long to wait before the next check."""
        terms = await self._endpoint.ask(AUTHENTICATOR, Hello(), Terms)
        wanted = (self._dataset, terms.encoder.digest, terms.golden_set, terms.policy)
        held = self.valid_tag()
        tag: Tag | None = held[1] if held else None
        if not (
            tag
            and (tag.dataset, tag.encoder, tag.golden_set, tag.policy) == wanted
            and _until_renewal(tag) > 0
        ):
            tag = self._accept(await self._submit(terms))
        if tag is None:
            return REFUSED_RECHECK_SECONDS
        return min(max(_until_renewal(tag), 1.0), RECHECK_SECONDS)

    async def _submit(self, terms: Terms) -> Decision:
        encoder = terms.encoder.digest
        expected = self._approved_encoder or self._ledger.pinned_encoder() or encoder
        if encoder != expected:
            raise InputError(
                f"The authenticator offers the encoder {encoder}, but {self._site.name} has "
                f"pinned {expected}. An encoder decides what leaves the lab. If you trust the "
                f'new one, put approved_encoder = "{encoder}" in the config.'
            )
        if self._embeddings is None or self._embeddings[0] != encoder:
            await self._bench.download(self._endpoint.blobs, AUTHENTICATOR, terms.encoder)
            snapshot = unpack(self._ledger.blobs.get(self._dataset))
            vectors = await self._bench.embed(encoder, snapshot["pixels"])
            self._embeddings = encoder, pack({"embeddings": vectors, "labels": snapshot["labels"]})
            self._ledger.pin_encoder(encoder)
        with self._endpoint.blobs.offer(self._embeddings[1]) as offer:
            submission = Submission(self._dataset, encoder, offer.to(AUTHENTICATOR))
            return await self._endpoint.ask(AUTHENTICATOR, submission, Decision)

    def _accept(self, decision: Decision) -> Tag | None:
        answer: Tag | Refusal
        if decision.verified:
            answer = verify_tag(decision.document, self._trust, self._site, time.time())
        else:
            answer = decision.document.verify(self._trust.authenticator, Refusal)
        if (answer.site, answer.dataset) != (self._site.name, self._dataset):
            raise PeerError("the decision is on other images")
        self._ledger.add_decision(decision)
        if isinstance(answer, Refusal):
            if answer != self._refusal:
                log.warning("%s was refused (%s): %r", answer.site, answer.verdict, answer.reason)
            self._refusal = answer
            return None
        log.info("%s has a tag for %d images", answer.site, sum(answer.class_counts))
        self._embeddings = None
        self._ledger.blobs.keep_only({self._dataset})
        self.tagged.set()
        return answer


def _until_renewal(tag: Tag) -> float:
    return tag.issued + RENEW_AFTER * (tag.expires - tag.issued) - time.time()
