"""What is heavy in an agent: downloaded models, and where jobs run on them."""

import asyncio
import threading
from collections import defaultdict

from fededauth_agent.annex import Annex
from fededauth_agent.config import AgentConfig
from fededauth_agent.jobs import Job, Learn, Tools
from fededauth_broker.courier import Courier
from fededauth_broker.tasks import Worker
from fededauth_protocol.messages import Blob
from fededauth_protocol.names import Digest
from fededauth_protocol.release import MAX_MODEL_BYTES
from fededauth_protocol.state import BlobStore

IDLE_SECONDS = 300.0
"""For which an annex waits for the site's next turn. Starting another costs a few seconds."""


class Workbench:
    """It holds nothing of a site's own, so agents in one process can share it.

    With `apart`, jobs run in an annex, one at a time. Otherwise they run on up to `lanes` threads
    of this process.
    """

    def __init__(self, config: AgentConfig, *, apart: bool = False, lanes: int = 1) -> None:
        self.cache = BlobStore(config.cache_folder)
        self.tools = Tools(config.cache_folder, config.threads, config.cpu_share)
        self._config, self._apart, self._worker = config, apart, Worker(lanes)
        self._downloading: defaultdict[Digest, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._working = asyncio.Lock()
        self._annex: Annex | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def download(self, blobs: Courier, sender: str, blob: Blob) -> None:
        """Have the blob in the cache. A damaged copy is pulled again."""
        async with self._downloading[blob.digest]:
            if not self.cache.holds(blob.digest):
                self.cache.put(await blobs.fetch(sender, blob, MAX_MODEL_BYTES))

    async def do(self, job: Job) -> bytes:
        if self._apart:
            return await self._do_apart(job)
        abandoned = threading.Event()
        try:
            return await self._worker.call(self.tools.do, job, abandoned)
        finally:
            abandoned.set()

    def rest(self) -> None:
        """Give the annex's memory back, unless it is at work."""
        if self._annex and not self._working.locked():
            self._annex.stop()
            self._worker.submit(self._annex.close)  # After any job that still reads from it.
            self._annex = None

    async def _do_apart(self, job: Job) -> bytes:
        keep = False
        try:
            async with self._working:
                if self._idle:
                    self._idle.cancel()
                if self._annex is None or not self._annex.is_running:
                    self._annex = Annex(self._config)
                result = await self._worker.call(self._annex.do, job)
            keep = isinstance(job, Learn)
            return result
        finally:
            if keep:
                self._idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.rest)
            else:
                self.rest()
