"""What is heavy in an agent: downloaded models, and the one thread that runs them.

It holds nothing of a site's own, so agents in one process can share it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from fededauth_broker.courier import Courier
from fededauth_models.deltas import decode
from fededauth_models.images import Pixels
from fededauth_models.runtime import BATCH, MAX_MODEL_BYTES, OnnxModel
from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import Blob, Recipe
from fededauth_protocol.names import Digest
from fededauth_protocol.state import BlobStore
from fededauth_protocol.tensors import Array, Tensors, unpack

if TYPE_CHECKING:
    from fededauth_models.training import Trainer

T = TypeVar("T")


class Workbench:
    def __init__(self, cache: Path, threads: int) -> None:
        self.cache = BlobStore(cache)
        self._threads = threads
        self._worker = ThreadPoolExecutor(1)
        self._downloading: defaultdict[Digest, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._intact: set[Digest] = set()
        self._encoder: tuple[Digest, OnnxModel] | None = None
        self._trainer: tuple[Digest, Trainer] | None = None

    async def download(self, blobs: Courier, sender: str, blob: Blob) -> None:
        """Have the blob in the cache. A damaged copy is pulled again."""
        async with self._downloading[blob.digest]:
            if blob.digest in self._intact and self.cache.path(blob.digest).exists():
                return
            if self.cache.find(blob.digest) is None:
                self.cache.put(await blobs.fetch(sender, blob, MAX_MODEL_BYTES))
            self._intact.add(blob.digest)

    async def embed(self, encoder: Digest, pixels: Pixels) -> Array:
        model = await self._work(self._load_encoder, encoder, pixels.shape[1])
        embeddings = np.empty((len(pixels), model.width), np.float32)
        step = 8 * BATCH  # In pieces, so that Ctrl-C is heeded.
        for start in range(0, len(pixels), step):
            embeddings[start : start + step] = await self._work(model, pixels[start : start + step])
        return embeddings

    async def train(
        self, frozen: Digest, model: bytes, snapshot: Tensors, recipe: Recipe
    ) -> Tensors:
        return await self._work(self._train, frozen, model, snapshot, recipe)

    def _load_encoder(self, digest: Digest, image_size: int) -> OnnxModel:
        if self._encoder is None or self._encoder[0] != digest:
            try:
                model = OnnxModel(self.cache.get(digest), image_size, self._threads)
            except PeerError as error:
                raise PeerError(f"the encoder is refused: {error}") from None
            self._encoder = digest, model
        return self._encoder[1]

    def _train(self, frozen: Digest, model: bytes, snapshot: Tensors, recipe: Recipe) -> Tensors:
        from fededauth_models.training import Trainer

        self._encoder = None  # It is seldom needed again, and memory is.
        weights = decode(unpack(model))
        if self._trainer is None or self._trainer[0] != frozen:
            self._trainer = frozen, Trainer(unpack(self.cache.get(frozen)), weights, self._threads)
        return self._trainer[1].train(weights, snapshot["pixels"], snapshot["labels"], recipe)

    async def _work(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._worker, function, *arguments)
