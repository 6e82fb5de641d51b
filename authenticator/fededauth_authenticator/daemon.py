"""The authenticator on the broker: hands out the encoder, and answers each submission."""

import asyncio
import logging
import time
from contextlib import closing
from typing import NoReturn

import msgspec
import numpy as np

from fededauth_authenticator.config import AuthenticatorConfig
from fededauth_authenticator.encoder import load_encoder
from fededauth_authenticator.ledger import Ledger
from fededauth_authenticator.screen import Finding, Screen, read_golden
from fededauth_broker.endpoint import Endpoint
from fededauth_broker.tasks import race
from fededauth_protocol.envelope import Envelopes
from fededauth_protocol.errors import PeerError
from fededauth_protocol.federation import Sites, Trust, require_keys_of
from fededauth_protocol.files import read_json
from fededauth_protocol.messages import MAX_SITE_IMAGES, Content, Decision, Hello, Submission, Terms
from fededauth_protocol.names import CLASSES, digest_of
from fededauth_protocol.signed import sign
from fededauth_protocol.tags import RENEW_AFTER, Refusal, Tag
from fededauth_protocol.tensors import require_layout, unpack

log = logging.getLogger(__name__)

_COARSE_REASONS = {
    "review": "The images need an auditor's review.",
    "rejected": "The images did not pass screening.",
}


class Authenticator:
    def __init__(self, config: AuthenticatorConfig) -> None:
        self._trust = trust = read_json(config.trust, Trust)
        self._keys = require_keys_of(trust.authenticator, config.state)
        self._sites = Sites(config.roster, trust)
        self._lifetime = config.tag_days * 86400
        self._ledger = Ledger(config.state)
        golden = read_golden(config.golden, trust.image_size)
        self._golden_set = golden.digest()
        self._encoder = load_encoder(config.encoder, trust.image_size, config.state)
        self._screen = Screen(golden, self._encoder, config.policy)
        self._policy = config.policy.digest()
        self._judging = asyncio.Lock()
        self.endpoint = Endpoint(
            Envelopes(self._keys, trust, self._sites),
            config.broker,
            self._ledger.spool,
            self._answer,
        )
        log.info("Screening against %d golden images, with %s", len(golden), self._encoder.digest)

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
        asked = (self._sites[site], submission.dataset, submission.embeddings.digest)
        terms = (self._trust.epoch, self._encoder.digest, self._golden_set, self._policy)
        request = digest_of(msgspec.json.encode((asked, terms)))
        since = time.time() - RENEW_AFTER * self._lifetime
        if standing := self._ledger.standing_decision(site, request, since):
            return standing
        limit = MAX_SITE_IMAGES * (4 * self._encoder.embed.width + 1) + 1024
        data = await self.endpoint.blobs.fetch(site, submission.embeddings, limit)
        async with self._judging:
            finding = await asyncio.to_thread(self._judge, data)
        now = time.time()
        decision = self._sign(site, submission, finding, now)
        self._ledger.record(site, request, now, finding, decision)
        log.info("%s: %s. %s", site, finding.verdict, " ".join(finding.reasons))
        return decision

    def _judge(self, data: bytes) -> Finding:
        tensors = unpack(data)
        count = tensors["labels"].size if "labels" in tensors else 0
        require_layout(
            tensors,
            {
                "embeddings": ((count, self._encoder.embed.width), np.dtype(np.float32)),
                "labels": ((count,), np.dtype(np.uint8)),
            },
        )
        if (tensors["labels"] >= len(CLASSES)).any():
            raise PeerError("a label is not one of the classes")
        return self._screen.judge(tensors["embeddings"], tensors["labels"])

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
            document = Refusal(
                federation=self._trust.federation,
                site=site,
                dataset=submission.dataset,
                verdict=finding.verdict,
                reason=_COARSE_REASONS.get(finding.verdict) or finding.reasons[0],
                issued=now,
            )
        return Decision(sign(self._keys, document), isinstance(document, Tag))
