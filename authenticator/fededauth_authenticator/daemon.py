"""The authenticator on the broker: hands out the encoder, and answers each submission."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import closing
from typing import NoReturn

import msgspec
import numpy as np
from msgspec.structs import replace

from fededauth_authenticator.config import AuthenticatorConfig
from fededauth_authenticator.detectors import DEFAULT_DETECTORS
from fededauth_authenticator.detectors.interface import Detector
from fededauth_authenticator.findings import Finding
from fededauth_authenticator.ledger import Ledger, Request
from fededauth_authenticator.review import Approval
from fededauth_authenticator.screen import Screen
from fededauth_broker.endpoint import Endpoint
from fededauth_broker.tasks import race
from fededauth_protocol.envelope import Envelopes
from fededauth_protocol.errors import PeerError
from fededauth_protocol.federation import Sites, Trust, require_keys_of
from fededauth_protocol.files import read_json
from fededauth_protocol.messages import MAX_SITE_IMAGES, Content, Decision, Hello, Submission, Terms
from fededauth_protocol.names import digest_of
from fededauth_protocol.signed import sign
from fededauth_protocol.tags import RENEW_AFTER, Refusal, Tag
from fededauth_protocol.tensors import Array, require_layout, unpack

log = logging.getLogger(__name__)

_WEEK = 7 * 86400


class Authenticator:
    def __init__(
        self, config: AuthenticatorConfig, detectors: Sequence[Detector] = DEFAULT_DETECTORS
    ) -> None:
        self._config = config
        self._trust = trust = read_json(config.trust, Trust)
        self._keys = require_keys_of(trust.authenticator, config.state)
        self._sites = Sites(config.roster, trust)
        self._lifetime = config.tag_days * 86400
        self._ledger = Ledger(config.state)
        self._screen = screen = Screen.from_folder(
            config.golden, config, detectors, trust.subject, config.state
        )
        self._ledger.set_suspect_golden(screen.reference.suspect_images())
        self._encoder = screen.encoder
        self._golden_set, self._policy = screen.reference.golden_digest, screen.policy_digest
        terms = (trust.epoch, self._encoder.digest, self._golden_set, self._policy)
        self._terms = digest_of(msgspec.json.encode(terms))
        self._judging = asyncio.Lock()
        envelopes = Envelopes(self._keys, trust, self._sites)
        self.endpoint = Endpoint(envelopes, config.broker, self._ledger.spool, self._answer)
        log.info("Ready to screen, with the encoder %s", self._encoder.digest)

    async def run(self) -> NoReturn:
        with closing(self._ledger), self.endpoint.blobs.offer(self._encoder.onnx) as self._offer:
            await race(self.endpoint.run())

    async def _answer(self, site: str, request: Content) -> Content:
        match request:
            case Hello():
                return Terms(self._offer.to(site), self._golden_set, self._policy)
            case Submission():
                try:
                    return await self._decide(site, request)
                except PeerError as error:
                    log.warning("Refused a submission from %s: %s", site, error)
                    raise
        raise PeerError("not a request for the authenticator")

    async def _decide(self, site: str, submission: Submission) -> Decision:
        if submission.encoder != self._encoder.digest:
            raise PeerError("the embeddings are from another encoder")
        request = Request(site, submission.dataset, submission.embeddings.digest, self._terms)
        since = time.time() - RENEW_AFTER * self._lifetime
        if standing := self._ledger.standing_decision(request, since):
            return standing
        self._limit_attempts(request)
        limit = MAX_SITE_IMAGES * (4 * self._encoder.embed.width + 1) + 1024
        data = await self.endpoint.blobs.fetch(site, submission.embeddings, limit)
        # One at a time, so that submitting at once gets round neither the limit nor the copy check.
        async with self._judging:
            self._limit_attempts(request)
            embeddings, labels = self._unpack(data)
            others = self._ledger.fingerprints_of_others(request)
            finding, exhibits = await asyncio.to_thread(
                self._screen.judge, embeddings, labels, others
            )
            if finding.verdict == "review" and (signed := self._ledger.approval(request)):
                approval = signed.verify(self._trust.authenticator, Approval)
                note = f"Approved by {approval.auditor}: {approval.reason}"
                finding = replace(finding, verdict="verified", reasons=(*finding.reasons, note))
            now = time.time()
            decision = self._sign(site, submission, finding, now)
            self._ledger.record(request, now, len(labels), finding, decision, exhibits)
        log.info("%s: %s. %s", site, finding.verdict, " ".join(finding.reasons))
        return decision

    def _limit_attempts(self, request: Request) -> None:
        """Otherwise a site could feel its way to just under the cut-off."""
        allowed, least = self._config.attempts_per_week, self._config.policy.min_images
        tried = self._ledger.attempts(request.site, time.time() - _WEEK, least)
        if request.embeddings not in tried and len(tried) >= allowed:
            raise PeerError(f"too many attempts: {allowed} different sets are judged in a week")

    def _unpack(self, data: bytes) -> tuple[Array, Array]:
        tensors = unpack(data)
        count = tensors["labels"].size if "labels" in tensors else 0
        require_layout(
            tensors,
            {
                "embeddings": ((count, self._encoder.embed.width), np.dtype(np.float32)),
                "labels": ((count,), np.dtype(np.uint8)),
            },
        )
        if (tensors["labels"] >= len(self._trust.classes)).any():
            raise PeerError("a label is not one of the classes")
        return tensors["embeddings"], tensors["labels"]

    def _sign(self, site: str, submission: Submission, finding: Finding, now: float) -> Decision:
        document: Tag | Refusal
        if finding.verdict == "verified":
            document = Tag(
                federation=self._trust.federation,
                epoch=self._trust.epoch,
                site=site,
                site_key=self._sites[site].fingerprint,
                dataset=submission.dataset,
                class_counts=finding.class_counts,
                encoder=self._encoder.digest,
                golden_set=self._golden_set,
                policy=self._policy,
                serial=self._ledger.next_serial(),
                issued=now,
                expires=now + self._lifetime,
            )
        else:
            least = self._config.policy.min_images
            coarse_reasons = {
                "review": "The images need an auditor's review.",
                "rejected": "The images did not pass screening.",
                "insufficient": f"At least {least} images that can be checked are needed.",
            }
            document = Refusal(
                federation=self._trust.federation,
                site=site,
                dataset=submission.dataset,
                verdict=finding.verdict,
                reason=coarse_reasons[finding.verdict],
                issued=now,
            )
        return Decision(sign(self._keys, document), isinstance(document, Tag))
