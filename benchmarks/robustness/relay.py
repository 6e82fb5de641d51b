"""A TCP relay on loopback that mistreats the MQTT messages passing through it."""

import asyncio
import random
import threading
from contextlib import suppress
from typing import Literal

Mode = Literal["drop", "repeat", "reorder", "slow", "cut"]
SLOW_BYTES_PER_SECOND = 250_000
_PUBLISH = 3


async def read_packet(reader: asyncio.StreamReader) -> bytes:
    header, length, shift = await reader.readexactly(1), 0, 0
    while True:
        header += await reader.readexactly(1)
        length, shift = length | (header[-1] & 127) << shift, shift + 7
        if header[-1] < 128:
            return header + await reader.readexactly(length)


class Relay:
    def __init__(self, broker_port: int, seed: int) -> None:
        self.mode: Mode | None = None
        self.harmed = 0
        self._broker_port, self._random = broker_port, random.Random(seed)
        self._loop = asyncio.new_event_loop()
        listening = asyncio.start_server(self._connect, "127.0.0.1", 0)
        self._server = self._loop.run_until_complete(listening)
        self.port: int = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._server.close)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            back, forth = await asyncio.open_connection("127.0.0.1", self._broker_port)
            await asyncio.gather(self._pass(reader, forth), self._pass(back, writer))
        writer.close()

    async def _pass(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def write(packet: bytes) -> None:
            if not writer.is_closing():
                writer.write(packet)

        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                packet = await read_packet(reader)
                mode = self.mode if packet[0] >> 4 == _PUBLISH else None
                if mode == "cut" and len(packet) < 100_000:
                    mode = None
                if mode in ("drop", "repeat", "reorder") and self._random.random() > 0.4:
                    mode = None
                self.harmed += mode is not None
                if mode == "cut":
                    self.mode = None
                    write(packet[: self._random.randrange(len(packet))])
                    break
                if mode == "slow":
                    await asyncio.sleep(len(packet) / SLOW_BYTES_PER_SECOND)
                if mode in ("repeat", "reorder"):  # A repeat may come rounds later.
                    delay = self._random.uniform(0, 5 if mode == "repeat" else 0.5)
                    self._loop.call_later(delay, write, packet)
                if mode not in ("drop", "reorder"):
                    write(packet)
                    await writer.drain()
        writer.close()
