"""The authenticator on the broker: hands out the encoder, and answers each submission."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NoReturn

import numpy as np
from msgspec.structs import replace

from fededauth_authenticator.config import AuthenticatorConfig
from fededauth_authenticator.detectors import DEFAULT_DETECTORS
from fededauth_authenticator.detectors.interface import Detector
from fededauth_authenticator.findings import Finding
from fededauth_authenticator.ledger import Ledger, Request
from fededauth_authenticator.review import Approval
from fededauth_authenticator.screen import Screen
from fededauth_broker.station import Station
from fededauth_broker.tasks import race
from fededauth_protocol.errors import PeerError
from fededauth_protocol.events import TermsSet
from fededauth_protocol.identity import Identity
from fededauth_protocol.lists import Roster
from fededauth_protocol.messages import (
    MAX_SITE_IMAGES,
    Content,
    Decision,
    Hello,
    Status,
    Submission,
    Terms,
)
from fededauth_protocol.names import AUTHENTICATOR, RESERVED
from fededauth_protocol.party import Party
from fededauth_protocol.signed import sign
from fededauth_protocol.tags import RENEW_AFTER, Refusal, Tag, verify_tag
from fededauth_protocol.tensors import Array, require_layout, unpack

log = logging.getLogger(__name__)

_WEEK = 7 * 86400


class Authenticator:
    def __init__(
        self, config: AuthenticatorConfig, detectors: Sequence[Detector] = DEFAULT_DETECTORS
    ) -> None:
        self._config = config
        self._party = party = Party(config.state, AUTHENTICATOR)
        self._lifetime = config.tag_days * 86400
        self._ledger = Ledger(party)
        self._screen = screen = Screen.from_folder(
            config.golden, config, detectors, party.trust.subject, config.state
        )
        self._ledger.set_suspect_golden(screen.reference.suspect_images())
        self._encoder = screen.encoder
        self._golden_set, self._policy = screen.reference.golden_digest, screen.policy_digest
        self._terms = self._ledger.set_terms(
            TermsSet(self._encoder.digest, self._golden_set, self._policy)
        )
        self._ledger.issue_tag_list(config.list_days)
        self._judging = asyncio.Lock()
        self._submitting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._station = Station(party, config.broker, config.monitoring, self._answer, self._status)
        self.endpoint = self._station.endpoint
        log.info("Ready to screen, with the encoder %s", self._encoder.digest)

    async def run(self) -> NoReturn:
        with closing(self._ledger), self.endpoint.blobs.offer(self._encoder.onnx) as self._offer:
            await race(self._station.run(), self._issue_lists())

    async def _issue_lists(self) -> NoReturn:
        """An auditor revokes from another process."""
        while True:
            self._ledger.issue_tag_list(self._config.list_days)
            self._station.refresh()
            await asyncio.sleep(0.25)

    def _status(self) -> Status:
        roster = self._party.held(Roster)
        verdicts, on_hold, missing = self._ledger.verdicts(), self._ledger.on_hold(), {}
        for site in filter(self._is_ours, roster.sites if roster else ()):
            if roster and site in roster.revoked:
                missing[site] = "revoked by the operator"
            elif (verdict := verdicts.get(site)) != "verified":
                missing[site] = f"its verdict is {verdict}" if verdict else "it has sent nothing"
            elif site in on_hold:
                missing[site] = "its tags are revoked"
        warnings = [] if roster else [f"There is no roster. {Roster.REMEDY}"]
        busy = sum(lock.locked() for lock in self._submitting.values())
        activity = f"Screening {busy} sites" if busy else "Waiting for sites to screen"
        return Status(activity, tuple(warnings), missing, {"sites_screened": len(verdicts)})

    async def _answer(self, site: str, request: Content) -> Content:
        match request:
            case Hello():
                self._member(site)
                revoked, head = self._ledger.revoked().get(site, 0), self._ledger.head()
                offer = self._offer.to(site)
                return Terms(offer, self._golden_set, self._policy, revoked, time.time(), head)
            case Submission():
                try:
                    async with self._submitting[site]:  # So a site has one blob in the spool.
                        return await self._decide(site, request)
                except PeerError as error:
                    log.warning("Refused a submission of %s: %s", site, error, extra={"site": site})
                    raise
        raise PeerError("not a request for the authenticator")

    def _is_ours(self, site: str) -> bool:
        return self._party.trust.authenticator_of(site).name == self._party.name

    def _member(self, site: str) -> Identity:
        roster = self._party.held(Roster)
        if roster is None or site in RESERVED or site not in self._party.envelopes.peers:
            raise PeerError("not a site on the roster")
        if not self._is_ours(site):
            raise PeerError("another authenticator screens this site")
        if site in roster.revoked:
            self._offer.recipients.discard(site)
            raise PeerError("the operator has revoked the site")
        return self._party.envelopes.peers[site]

    def _standing(self, request: Request, site: Identity) -> Decision | None:
        """Not if either party's keys have changed since."""
        now, trust = time.time(), self._party.trust
        with suppress(PeerError):
            if held := self._ledger.standing_decision(request, now - RENEW_AFTER * self._lifetime):
                if held.verified:
                    verify_tag(held.document, trust, site, now)
                else:
                    held.document.verify(self._party.keys.identity, Refusal)
                return held
        return None

    async def _decide(self, site: str, submission: Submission) -> Decision:
        if submission.encoder != self._encoder.digest:
            raise PeerError("the embeddings are from another encoder")
        ledger = self._ledger
        request = Request(site, submission.dataset, submission.embeddings.digest, self._terms)
        if standing := self._standing(request, self._member(site)):
            return standing
        self._limit_attempts(request)
        limit = MAX_SITE_IMAGES * (4 * self._encoder.embed.width + 1) + 1024
        # One at a time, so that submitting at once does not get round the copy check.
        async with (
            self.endpoint.blobs.spooled(site, submission.embeddings, limit) as read,
            self._judging,
        ):
            embeddings, labels = self._unpack(read())
            others = ledger.fingerprints(self._terms)
            own = others.pop(site, None)
            finding, exhibits = await asyncio.to_thread(
                self._screen.judge, embeddings, labels, others.items(), own
            )
            with ledger.transaction():  # An auditor may be revoking at this very moment.
                finding, now = self._after_review(request, finding), time.time()
                decision = self._sign(self._member(site), submission, finding, now)
                ledger.record(request, now, len(labels), finding, decision, exhibits)
        reasons = " ".join(finding.reasons)
        log.info("%s: %s. %s", site, finding.verdict, reasons, extra={"site": site})
        return decision

    def _after_review(self, request: Request, finding: Finding) -> Finding:
        if finding.verdict == "verified" and request.site in self._ledger.on_hold():
            reasons = (*finding.reasons, "Its earlier tags were revoked.")
            finding = replace(finding, verdict="review", reasons=reasons)
        if finding.verdict == "review" and (signed := self._ledger.approval(request)):
            approval = self._party.trust.verify_past(signed, self._party.name, Approval)
            note = f"Approved by {approval.auditor}: {approval.reason}"
            finding = replace(finding, verdict="verified", reasons=(*finding.reasons, note))
        return finding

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
        if (tensors["labels"] >= len(self._party.trust.classes)).any():
            raise PeerError("a label is not one of the classes")
        return tensors["embeddings"], tensors["labels"]

    def _sign(
        self, site: Identity, submission: Submission, finding: Finding, now: float
    ) -> Decision:
        document: Tag | Refusal
        if finding.verdict == "verified":
            document = Tag(
                federation=self._party.trust.federation,
                site=site.name,
                site_key=site.fingerprint,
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
                federation=self._party.trust.federation,
                site=site.name,
                dataset=submission.dataset,
                verdict=finding.verdict,
                reason=coarse_reasons[finding.verdict],
                issued=now,
            )
        return Decision(sign(self._party.keys, document), isinstance(document, Tag))
