"""An agent's heavy jobs. They hold nothing of a site's own from one to the next."""

import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fededauth_agent.snapshots import Snapshot, embed_new
from fededauth_models.deltas import decode, encode
from fededauth_models.images import Pixels
from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import Recipe
from fededauth_protocol.names import Digest
from fededauth_protocol.state import BlobStore
from fededauth_protocol.tensors import Array, pack, unpack

if TYPE_CHECKING:
    from fededauth_models.runtime import OnnxModel
    from fededauth_models.training import Trainer


class Embed(msgspec.Struct, frozen=True, tag=True):
    """Gives what is submitted for screening."""

    encoder: Digest
    image_size: int
    snapshot: Path
    earlier: tuple[Path, Path] | None
    """A snapshot that this encoder has seen, and what it gave."""


class Learn(msgspec.Struct, frozen=True, tag=True):
    """Gives the update, as it travels."""

    frozen: Digest
    model: bytes
    snapshot: Path
    recipe: Recipe


Job = Embed | Learn


class Pace:
    """Called between steps of a job. It rests in proportion, and ends a job that nobody awaits."""

    def __init__(self, share: float, abandoned: threading.Event) -> None:
        self._share, self._abandoned, self._since = share, abandoned, time.monotonic()

    def __call__(self) -> None:
        if self._abandoned.wait((time.monotonic() - self._since) * (1 / self._share - 1)):
            raise CancelledError
        self._since = time.monotonic()


class Tools(threading.local):
    """Keeps the last model loaded, for each thread."""

    def __init__(self, cache: Path, threads: int, cpu_share: float) -> None:
        self._cache, self._threads, self._cpu_share = BlobStore(cache), threads, cpu_share
        self._encoder: tuple[Digest, OnnxModel] | None = None
        self._trainer: tuple[Digest, Trainer] | None = None

    def do(self, job: Job, abandoned: threading.Event) -> bytes:
        pace = Pace(self._cpu_share, abandoned)
        result = self._embed(job, pace) if isinstance(job, Embed) else self._learn(job, pace)
        pace()
        return result

    def load_encoder(self, digest: Digest, image_size: int) -> OnnxModel:
        from fededauth_models.runtime import OnnxModel

        if self._encoder is None or self._encoder[0] != digest:
            try:
                model = OnnxModel(self._cache.get(digest), image_size, self._threads)
            except PeerError as error:
                raise PeerError(f"the encoder is refused: {error}") from None
            self._encoder = digest, model
        return self._encoder[1]

    def _embed(self, job: Embed, pace: Pace) -> bytes:
        model, snapshot = self.load_encoder(job.encoder, job.image_size), Snapshot(job.snapshot)
        earlier = None
        if job.earlier:
            earlier = Snapshot(job.earlier[0]), unpack(job.earlier[1].read_bytes())["embeddings"]

        def embed(pixels: Pixels) -> Array:
            pace()
            return model(pixels)

        embeddings = embed_new(snapshot, earlier, model.width, embed)
        return pack({"embeddings": embeddings, "labels": snapshot.labels})

    def _learn(self, job: Learn, pace: Pace) -> bytes:
        from fededauth_models.training import Trainer

        self._encoder = None  # It is seldom needed again, and memory is.
        weights, snapshot = decode(unpack(job.model)), Snapshot(job.snapshot)
        if self._trainer is None or self._trainer[0] != job.frozen:
            frozen = unpack(self._cache.get(job.frozen))
            self._trainer = job.frozen, Trainer(frozen, weights, self._threads)
        delta = self._trainer[1].train(weights, snapshot, snapshot.labels, job.recipe, pace)
        return pack(encode(delta, job.recipe.precision))
