"""What would leave the lab, worked out before any of it does."""

import asyncio
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from fededauth_agent.config import AgentConfig
from fededauth_agent.ledger import Ledger, pinned_encoder
from fededauth_agent.screening import require_pinned
from fededauth_agent.workbench import Workbench
from fededauth_broker.endpoint import Endpoint
from fededauth_broker.visit import REPLY_SECONDS, ask_each
from fededauth_models.folders import read_folder
from fededauth_models.listing import Skipped
from fededauth_protocol.errors import FedEDAuthError, PeerError
from fededauth_protocol.files import write_atomically
from fededauth_protocol.messages import Hello, Terms
from fededauth_protocol.names import AGENT, Digest
from fededauth_protocol.party import Party
from fededauth_protocol.state import lock_folder
from fededauth_protocol.tensors import pack

_DOWNLOAD_SECONDS = 1800


class Preview(msgspec.Struct, frozen=True):
    site: str
    broker: str
    class_counts: dict[str, int]
    files: tuple[str, ...]
    skipped: tuple[Skipped, ...]
    encoder: Digest
    width: int
    size: int


def preview(config: AgentConfig, out: Path | None = None) -> Preview:
    """It sends a greeting, if it has to fetch the encoder, and nothing about the photos."""
    party, bench = Party(config.state, AGENT), Workbench(config)
    images = read_folder(config.images, party.trust.subject)
    encoder = pinned = config.approved_encoder or pinned_encoder(config.state)
    if encoder is None or not bench.cache.holds(encoder):
        encoder = _fetch_encoder(config, party, bench, pinned)
    model = bench.tools.load_encoder(encoder, party.trust.image_size)
    data = pack({"embeddings": model(images.pixels), "labels": images.labels})
    if pinned is None:  # So that what leaves the lab is what was shown.
        with closing(Ledger(config.state)) as ledger:
            ledger.pin_encoder(encoder)
    if out:
        write_atomically(out, data, private=True)
    counts = np.bincount(images.labels, minlength=2).tolist()
    return Preview(
        party.name,
        str(config.broker),
        dict(zip(party.trust.classes, counts, strict=True)),
        images.files,
        images.skipped,
        encoder,
        model.width,
        len(data),
    )


def _fetch_encoder(
    config: AgentConfig, party: Party, bench: Workbench, pinned: Digest | None
) -> Digest:
    async def fetch(endpoint: Endpoint, peer: str) -> Digest:
        async with asyncio.timeout(REPLY_SECONDS):
            offered = (await endpoint.ask(peer, Hello(), Terms)).encoder
        require_pinned(offered.digest, pinned)
        await bench.download(endpoint.blobs, peer, offered)
        return offered.digest

    with lock_folder(config.state):  # A second connection would throw the daemon off.
        peers = [party.trust.authenticator_of(party.name).name]
        (digest,) = ask_each(party, config.broker, peers, fetch, _DOWNLOAD_SECONDS).values()
    if isinstance(digest, PeerError):
        raise FedEDAuthError(f"Cannot get the encoder: {digest}. Try: fededauth doctor")
    return digest
