"""Moves blobs: serves what this party offers, and pulls what others offer into a spool folder."""

import asyncio
import logging
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from fededauth_broker.tasks import race, wait_at_most
from fededauth_protocol.blobs import Offer, chunk_count, decrypt
from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import (
    CHUNK_BYTES,
    Blob,
    Chunk,
    Gone,
    Pull,
    Receipt,
    Transfer,
)
from fededauth_protocol.transfer import FIRST_PATIENCE, Line, Source, Window

log = logging.getLogger(__name__)

GRACE_SECONDS = 120
SLOWEST_BYTES_PER_SECOND = 10_000
"""A transfer is given up when it falls this far behind this rate."""
_LARGE = 64 << 20


@dataclass(frozen=True)
class _Fetch:
    path: Path
    arrived: asyncio.Future[None]
    started: asyncio.Event


class Courier:
    def __init__(
        self, send: Callable[[str, Transfer], None], drained: asyncio.Event, spool: Path
    ) -> None:
        self._send, self._drained, self._spool = send, drained, spool
        self._line = Line()
        self._asked = asyncio.Event()
        self._offers: dict[bytes, Offer] = {}
        self._window = Window()
        self._fetches: dict[Source, _Fetch] = {}
        self._fetching = asyncio.Event()

    @contextmanager
    def offer(self, data: bytes) -> Iterator[Offer]:
        offer = Offer(data)
        self._offers[offer.id] = offer
        try:
            yield offer
        finally:
            del self._offers[offer.id]

    async def fetch(self, sender: str, blob: Blob, max_bytes: int) -> bytes:
        async with self.spooled(sender, blob, max_bytes) as read:
            return read()

    @asynccontextmanager
    async def spooled(
        self, sender: str, blob: Blob, max_bytes: int
    ) -> AsyncIterator[Callable[[], bytes]]:
        """It waits on disk until it is read, so that a queue of blobs takes no memory."""
        if blob.size > max_bytes:
            raise PeerError(f"oversize blob: {blob.size:,} bytes, and the limit is {max_bytes:,}")
        if blob.size > _LARGE and blob.size > shutil.disk_usage(self._spool).free / 4:
            log.error("%s offers %d MB, and the disk is too full for it", sender, blob.size >> 20)
            raise PeerError("there is no room for the blob")
        path = self._spool / secrets.token_hex(8)
        path.touch()
        try:
            await self._pull_into(path, sender, blob)
            yield lambda: decrypt(blob, path.read_bytes())
        finally:
            path.unlink()

    async def _pull_into(self, path: Path, sender: str, blob: Blob) -> None:
        source = (sender, blob.id)
        if source in self._fetches:
            raise PeerError("the blob is already being pulled")
        fetch = _Fetch(path, asyncio.get_running_loop().create_future(), asyncio.Event())
        self._fetches[source] = fetch
        self._window.begin(source, chunk_count(blob.size))
        self._fetching.set()
        try:
            self._pull()
            await fetch.started.wait()  # The sender is not to blame for the wait until then.
            async with asyncio.timeout(GRACE_SECONDS + blob.size / SLOWEST_BYTES_PER_SECOND):
                await fetch.arrived
            self._send(sender, Receipt(blob.id))
        except TimeoutError:
            raise PeerError(f"{sender} did not deliver the blob in time") from None
        finally:
            del self._fetches[source]
            self._window.end(source)
            if not self._fetches:
                self._fetching.clear()
            self._pull()

    async def run(self) -> NoReturn:
        await race(self._serve(), self._repeat())

    async def _serve(self) -> NoReturn:
        """Peers take turns, at the pace of the link. So none can fill memory or starve another."""
        while True:
            await self._drained.wait()
            if (chunks := self._line.serve(time.monotonic())) is None:
                self._asked.clear()
                await wait_at_most(self._asked, 1 if self._line else None)
                continue
            for peer, blob, index in chunks:
                if offer := self._offers.get(blob):
                    self._send(peer, offer.chunk(index))
                else:
                    self._line.finish(peer, blob)
            await asyncio.sleep(0)

    async def _repeat(self) -> NoReturn:
        """Ask again for chunks that were lost."""
        while True:
            await self._fetching.wait()
            await asyncio.sleep(FIRST_PATIENCE / 4)
            self._pull()

    def receive(self, sender: str, message: Transfer) -> bool:
        """Whether it was a chunk that had been asked for."""
        offer = self._offers.get(message.blob)
        fetch = self._fetches.get((sender, message.blob))
        match message:
            case Pull() if offer and sender in offer.recipients:
                self._line.ask(sender, offer.id, [i for i in message.indexes if i < offer.chunks])
                self._asked.set()
            case Pull():
                self._send(sender, Gone(message.blob))
            case Receipt():
                self._line.finish(sender, message.blob)
                self._asked.set()
            case Gone() if fetch and not fetch.arrived.done():
                fetch.arrived.set_exception(PeerError(f"{sender} no longer offers the blob"))
            case Chunk() if fetch and not fetch.arrived.done():
                return self._store(sender, message, fetch.path, fetch.arrived)
        return False

    def _store(self, sender: str, chunk: Chunk, path: Path, arrived: asyncio.Future[None]) -> bool:
        if not self._window.receive((sender, chunk.blob), chunk.index, time.monotonic()):
            return False
        try:
            with path.open("r+b") as file:
                file.seek(chunk.index * CHUNK_BYTES)
                file.write(chunk.data)
        except OSError as error:
            arrived.set_exception(error)
            return True
        if self._window.is_complete((sender, chunk.blob)):
            arrived.set_result(None)
        self._pull()
        return True

    def _pull(self) -> None:
        for sender, pull in self._window.pulls(time.monotonic()):
            self._fetches[sender, pull.blob].started.set()
            self._send(sender, pull)
