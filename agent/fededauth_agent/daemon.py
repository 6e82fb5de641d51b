"""The agent on the broker: keeps its tag, stays joined, and answers the coordinator."""

import asyncio
import logging
import random
from contextlib import closing
from typing import Literal, NoReturn

from fededauth_agent.config import AgentConfig
from fededauth_agent.ledger import Ledger
from fededauth_agent.screening import Screening
from fededauth_agent.workbench import Workbench
from fededauth_broker.endpoint import Endpoint
from fededauth_broker.tasks import race
from fededauth_models.deltas import encode
from fededauth_models.folders import read_folder
from fededauth_protocol.envelope import Envelopes
from fededauth_protocol.errors import FedEDAuthError, InputError, PeerError, require_extra
from fededauth_protocol.federation import Trust
from fededauth_protocol.files import read_json
from fededauth_protocol.identity import Keys
from fededauth_protocol.messages import (
    JOIN_INTERVAL,
    Content,
    Decline,
    Delivery,
    Done,
    Join,
    Train,
    Update,
)
from fededauth_protocol.names import AUTHENTICATOR, COORDINATOR, ROLES
from fededauth_protocol.release import verify_release
from fededauth_protocol.tensors import Tensors, pack, unpack

log = logging.getLogger(__name__)

Goal = Literal["verdict", "release"]

MAX_GLOBAL_MODEL_BYTES = 64 << 20


class Agent:
    def __init__(self, config: AgentConfig, bench: Workbench | None = None) -> None:
        self._trust = trust = read_json(config.trust, Trust)
        keys = Keys.load(config.state)
        if keys.name in ROLES:
            raise InputError(f"{config.state} holds the {keys.name}'s keys, not a site's.")
        self.name = keys.name
        self._ledger = Ledger(config.state)
        self._bench = bench or Workbench(config.cache_folder, config.threads)
        dataset = self._ledger.add_dataset(read_folder(config.images, trust.subject))
        peers = {AUTHENTICATOR: trust.authenticator, COORDINATOR: trust.coordinator}
        self.endpoint = Endpoint(
            Envelopes(keys, trust, peers), config.broker, self._ledger.spool, self._answer
        )
        self.screening = Screening(
            keys.identity,
            trust,
            dataset,
            config.approved_encoder,
            self._ledger,
            self._bench,
            self.endpoint,
        )
        self._orders: dict[Train, asyncio.Task[None]] = {}
        self._released = asyncio.Event()

    async def run(self, until: Goal | None = None) -> None:
        """Until the goal is reached, or without one until cancelled."""
        with closing(self._ledger):
            try:
                await race(self.endpoint.run(), self.screening.run(), self._pursue(until))
            finally:
                for task in self._orders.values():
                    task.cancel()

    async def _pursue(self, goal: Goal | None) -> None:
        if goal == "verdict":
            await self.screening.decided.wait()
        elif goal == "release":
            await race(self._stay_joined(), self._released.wait())
            await asyncio.sleep(0.2)  # Lets the reply to the delivery go out.
        else:
            await self._stay_joined()

    async def _stay_joined(self) -> NoReturn:
        await self.screening.tagged.wait()
        require_extra("train", f"{self.name} has its tag. Training")
        while True:
            if held := self.screening.valid_tag():
                try:
                    async with asyncio.timeout(6 * JOIN_INTERVAL):
                        await self.endpoint.ask(COORDINATOR, Join(held[0]), Done)
                except PeerError as error:
                    log.warning("%s could not join: %s", self.name, error)
                except TimeoutError:
                    log.info("%s is waiting for the coordinator", self.name)
                    continue
            await asyncio.sleep(JOIN_INTERVAL * random.uniform(0.75, 1.25))

    async def _answer(self, sender: str, request: Content) -> Content:
        match request:
            case Train() if sender == COORDINATOR:
                self._start(request)
            case Delivery() if sender == COORDINATOR:
                await self._take_release(request)
            case _:
                raise PeerError("not a request for an agent")
        return Done()

    def _start(self, order: Train) -> None:
        """Orders run side by side, so that an old one, replayed, cannot displace the current one.

        An old one ends at once: its model is no longer offered.
        """
        if order not in self._orders:
            task = self._orders[order] = asyncio.create_task(self._take_part(order))
            task.add_done_callback(lambda _: self._orders.pop(order))

    async def _take_part(self, order: Train) -> None:
        try:
            async with asyncio.timeout(order.seconds):
                blobs = self.endpoint.blobs
                model = await blobs.fetch(COORDINATOR, order.model, MAX_GLOBAL_MODEL_BYTES)
                await self._bench.download(blobs, COORDINATOR, order.frozen)
                await self._train(order, model)
        except (PeerError, TimeoutError) as error:
            log.warning("%s, round %d: %s", self.name, order.round, str(error) or "out of time")

    async def _train(self, order: Train, model: bytes) -> None:
        try:
            if not (held := self.screening.valid_tag()):
                raise PeerError("no valid tag")
            snapshot = unpack(self._ledger.blobs.get(held[1].dataset))
            delta = await self.learn(order, model, snapshot)
        except (FedEDAuthError, RuntimeError, MemoryError) as error:  # torch raises the last two.
            log.error("%s cannot train in round %d: %s", self.name, order.round, error)
            # The cause stays here: it may name the lab's files.
            await self.endpoint.ask(COORDINATOR, Decline(order.round, "cannot train"), Done)
            return
        with self.endpoint.blobs.offer(pack(encode(delta))) as offer:
            update = Update(order.round, order.model.digest, held[0], offer.to(COORDINATOR))
            await self.endpoint.ask(COORDINATOR, update, Done)
        log.info("%s: its update for round %d was delivered", self.name, order.round)

    async def learn(self, order: Train, model: bytes, snapshot: Tensors) -> Tensors:
        return await self._bench.train(order.frozen.digest, model, snapshot, order.recipe)

    async def _take_release(self, delivery: Delivery) -> None:
        release = verify_release(delivery.record, self._trust)
        if release.model != delivery.model.digest:
            raise PeerError("the model is not the one in the release's record")
        await self._bench.download(self.endpoint.blobs, COORDINATOR, delivery.model)
        self._ledger.add_release(delivery.record)
        log.info("%s has the release: %s", self.name, self._bench.cache.path(release.model))
        self._released.set()
