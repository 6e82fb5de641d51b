"""What is heavy in an agent: downloaded models, and the one thread that runs them.

It holds nothing of a site's own, so agents in one process can share it.
"""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fededauth_agent.snapshots import Snapshot, embed_new
from fededauth_broker.courier import Courier
from fededauth_broker.tasks import Worker
from fededauth_models.deltas import decode
from fededauth_models.folders import Labels
from fededauth_models.images import Pixels, Stack
from fededauth_models.runtime import OnnxModel
from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import Blob, Recipe
from fededauth_protocol.names import Digest
from fededauth_protocol.release import MAX_MODEL_BYTES
from fededauth_protocol.state import BlobStore
from fededauth_protocol.tensors import Array, Tensors, unpack

if TYPE_CHECKING:
    from fededauth_models.training import Trainer

T = TypeVar("T")


class Pace:
    """Called between steps of a job. It rests in proportion, and ends a job that nobody awaits."""

    def __init__(self, share: float, abandoned: threading.Event) -> None:
        self._share, self._abandoned, self._since = share, abandoned, time.monotonic()

    def __call__(self) -> None:
        if self._abandoned.wait((time.monotonic() - self._since) * (1 / self._share - 1)):
            raise CancelledError
        self._since = time.monotonic()


class Workbench:
    def __init__(self, cache: Path, threads: int, cpu_share: float = 1.0) -> None:
        self.cache = BlobStore(cache)
        self._threads, self._cpu_share = threads, cpu_share
        self._worker = Worker()
        self._downloading: defaultdict[Digest, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._encoder: tuple[Digest, OnnxModel] | None = None
        self._trainer: tuple[Digest, Trainer] | None = None

    async def download(self, blobs: Courier, sender: str, blob: Blob) -> None:
        """Have the blob in the cache. A damaged copy is pulled again."""
        async with self._downloading[blob.digest]:
            if not self.cache.holds(blob.digest):
                self.cache.put(await blobs.fetch(sender, blob, MAX_MODEL_BYTES))

    async def embed(
        self,
        encoder: Digest,
        image_size: int,
        snapshot: Snapshot,
        earlier: tuple[Snapshot, Array] | None = None,
    ) -> Array:
        model = await self._worker.call(self.load_encoder, encoder, image_size)

        async def embed(pixels: Pixels) -> Array:
            return await self._paced(lambda _: model(pixels))

        return await embed_new(snapshot, earlier, model.width, embed)

    async def train(
        self, frozen: Digest, model: bytes, pixels: Stack, labels: Labels, recipe: Recipe
    ) -> Tensors:
        def job(pace: Pace) -> Tensors:
            from fededauth_models.training import Trainer

            self._encoder = None  # It is seldom needed again, and memory is.
            weights = decode(unpack(model))
            if self._trainer is None or self._trainer[0] != frozen:
                fixed = unpack(self.cache.get(frozen))
                self._trainer = frozen, Trainer(fixed, weights, self._threads)
            return self._trainer[1].train(weights, pixels, labels, recipe, pace)

        return await self._paced(job)

    async def _paced(self, job: Callable[[Pace], T]) -> T:
        abandoned = threading.Event()

        def run() -> T:
            pace = Pace(self._cpu_share, abandoned)
            result = job(pace)
            pace()
            return result

        try:
            return await self._worker.call(run)
        finally:
            abandoned.set()

    def load_encoder(self, digest: Digest, image_size: int) -> OnnxModel:
        if self._encoder is None or self._encoder[0] != digest:
            try:
                model = OnnxModel(self.cache.get(digest), image_size, self._threads)
            except PeerError as error:
                raise PeerError(f"the encoder is refused: {error}") from None
            self._encoder = digest, model
        return self._encoder[1]
