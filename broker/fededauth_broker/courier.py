"""Moves blobs: serves what this party offers, and pulls what others offer into a spool folder."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from fededauth_protocol.blobs import Offer, chunk_count, decrypt
from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import CHUNK_BYTES, Blob, Chunk, Gone, Pull, Receipt, Transfer
from fededauth_protocol.transfer import FIRST_PATIENCE, Source, Window

GRACE_SECONDS = 120
SLOWEST_BYTES_PER_SECOND = 10_000
"""A transfer is given up when it falls this far behind this rate."""


class Courier:
    def __init__(self, send: Callable[[str, Transfer], None], spool: Path) -> None:
        self._send, self._spool = send, spool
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
        """Ask again for chunks that were lost."""
        while True:
            await self._fetching.wait()
            await asyncio.sleep(FIRST_PATIENCE / 4)
            self._pull()

    def receive(self, sender: str, message: Transfer) -> None:
        offer = self._offers.get(message.blob)
        fetch = self._fetches.get((sender, message.blob))
        match message:
            case Pull() if offer and sender in offer.recipients:
                for chunk in offer.chunks(message.indexes):
                    self._send(sender, chunk)
            case Pull():
                self._send(sender, Gone(message.blob))
            case Receipt() if offer:
                offer.receipts.add(sender)
            case Gone() if fetch and not fetch[1].done():
                fetch[1].set_exception(PeerError(f"{sender} no longer offers the blob"))
            case Chunk() if fetch and not fetch[1].done():
                self._store(sender, message, *fetch)

    def _store(self, sender: str, chunk: Chunk, path: Path, arrived: asyncio.Future[None]) -> None:
        if not self._window.receive((sender, chunk.blob), chunk.index, time.monotonic()):
            return
        try:
            with path.open("r+b") as file:
                file.seek(chunk.index * CHUNK_BYTES)
                file.write(chunk.data)
        except OSError as error:
            arrived.set_exception(error)
            return
        if self._window.is_complete((sender, chunk.blob)):
            arrived.set_result(None)
        self._pull()

    def _pull(self) -> None:
        for sender, pull in self._window.pulls(time.monotonic()):
            self._send(sender, pull)
