"""Moves blobs: serves what this party offers, and pulls what others offer into a spool folder."""

import asyncio
import logging
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from fededauth_broker.tasks import race
from fededauth_protocol.blobs import Offer, chunk_count, decrypt
from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import (
    CHUNK_BYTES,
    WINDOW,
    Blob,
    Chunk,
    Gone,
    Pull,
    Receipt,
    Transfer,
)
from fededauth_protocol.transfer import FIRST_PATIENCE, Source, Window

log = logging.getLogger(__name__)

GRACE_SECONDS = 120
SLOWEST_BYTES_PER_SECOND = 10_000
"""A transfer is given up when it falls this far behind this rate."""
_LARGE = 64 << 20
_TURN = 4


class Courier:
    def __init__(
        self, send: Callable[[str, Transfer], None], drained: asyncio.Event, spool: Path
    ) -> None:
        self._send, self._drained, self._spool = send, drained, spool
        self._wanted: dict[str, dict[tuple[bytes, int], None]] = {}
        self._asked = asyncio.Event()
        self._offers: dict[bytes, Offer] = {}
        self._window = Window()
        self._fetches: dict[Source, tuple[Path, asyncio.Future[None]]] = {}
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
        if blob.size > max_bytes:
            raise PeerError(f"oversize blob: {blob.size:,} bytes, and the limit is {max_bytes:,}")
        if blob.size > _LARGE and blob.size > shutil.disk_usage(self._spool).free / 4:
            log.error("%s offers %d MB, and the disk is too full for it", sender, blob.size >> 20)
            raise PeerError("there is no room for the blob")
        source = (sender, blob.id)
        if source in self._fetches:
            raise PeerError("the blob is already being pulled")
        path = self._spool / secrets.token_hex(8)
        path.touch()
        arrived: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._fetches[source] = (path, arrived)
        self._window.begin(source, chunk_count(blob.size))
        self._fetching.set()
        try:
            self._pull()
            async with asyncio.timeout(GRACE_SECONDS + blob.size / SLOWEST_BYTES_PER_SECOND):
                await arrived
            self._send(sender, Receipt(blob.id))
            return decrypt(blob, path.read_bytes())
        except TimeoutError:
            raise PeerError(f"{sender} did not deliver the blob in time") from None
        finally:
            del self._fetches[source]
            self._window.end(source)
            path.unlink()
            if not self._fetches:
                self._fetching.clear()
            self._pull()

    async def run(self) -> NoReturn:
        await race(self._serve(), self._repeat())

    async def _serve(self) -> NoReturn:
        """Peers take turns, at the pace of the link. So none can fill memory or starve another."""
        while True:
            await self._asked.wait()
            await self._drained.wait()
            peer = next(iter(self._wanted))
            wanted = self._wanted.pop(peer)
            for blob, index in [*wanted][:_TURN]:
                del wanted[blob, index]
                if offer := self._offers.get(blob):
                    self._send(peer, offer.chunk(index))
            if wanted:
                self._wanted[peer] = wanted
            elif not self._wanted:
                self._asked.clear()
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
                wanted = self._wanted.setdefault(sender, {})
                for index in message.indexes[: max(0, 2 * WINDOW - len(wanted))]:
                    if index < offer.chunks:
                        wanted[offer.id, index] = None
                self._asked.set()
            case Pull():
                self._send(sender, Gone(message.blob))
            case Receipt() if sender in self._wanted:  # It has them all, so repeats can go.
                rest = [one for one in self._wanted[sender] if one[0] != message.blob]
                self._wanted[sender] = dict.fromkeys(rest)
            case Gone() if fetch and not fetch[1].done():
                fetch[1].set_exception(PeerError(f"{sender} no longer offers the blob"))
            case Chunk() if fetch and not fetch[1].done():
                return self._store(sender, message, *fetch)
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
            self._send(sender, pull)
