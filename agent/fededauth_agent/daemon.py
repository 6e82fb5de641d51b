"""The agent on the broker: keeps its tag, stays joined, and answers the coordinator."""

import asyncio
import logging
import random
from contextlib import closing
from typing import Literal, NoReturn

from fededauth_agent.config import AgentConfig
from fededauth_agent.jobs import Learn
from fededauth_agent.ledger import Ledger
from fededauth_agent.screening import Screening
from fededauth_agent.workbench import Workbench
from fededauth_broker.station import Station
from fededauth_broker.tasks import race, wait_at_most
from fededauth_protocol.errors import FedEDAuthError, PeerError, require_extra
from fededauth_protocol.messages import (
    JOIN_INTERVAL,
    Content,
    Decline,
    Delivery,
    Done,
    Join,
    News,
    Status,
    Train,
    Update,
    Welcome,
)
from fededauth_protocol.names import AGENT, COORDINATOR, Digest
from fededauth_protocol.party import Party
from fededauth_protocol.release import verify_release
from fededauth_protocol.signed import Signed

log = logging.getLogger(__name__)

Goal = Literal["verdict", "release"]

MAX_GLOBAL_MODEL_BYTES = 64 << 20
KEPT_RELEASES = 5


class Agent:
    def __init__(self, config: AgentConfig, bench: Workbench | None = None) -> None:
        self._config, self._party = config, Party(config.state, AGENT)
        self.name = self._party.name
        self._ledger = Ledger(config.state)
        self._bench = bench or Workbench(config)
        self._station = Station(
            self._party, config.broker, config.monitoring, self._answer, self._status, self._wake
        )
        self.endpoint = self._station.endpoint
        self.screening = Screening(config, self._party, self._ledger, self._bench, self.endpoint)
        self._orders: dict[Train, asyncio.Task[None]] = {}
        self._deliveries: asyncio.Queue[Delivery] = asyncio.Queue(1)
        self._rejoin, self._released = asyncio.Event(), asyncio.Event()
        self._joined = False
        self._refusal: str | None = None
        self._frozen: Digest | None = None

    async def run(self, until: Goal | None = None) -> None:
        """Until the goal is reached, or without one until cancelled."""
        with closing(self._ledger):
            try:
                await race(self._station.run(), self.screening.run(), self._pursue(until))
            finally:
                for task in self._orders.values():
                    task.cancel()

    async def _pursue(self, goal: Goal | None) -> None:
        if goal == "verdict":
            await self.screening.decided.wait()
        else:
            reached = self._released if goal else asyncio.Event()
            await race(self._stay_joined(), self._take_releases(), reached.wait())

    def _wake(self) -> None:
        """With new keys, the site's or the authenticator's, the tag no longer holds."""
        self.screening.recheck.set()
        self._rejoin.set()

    async def _stay_joined(self) -> NoReturn:
        await self.screening.tagged.wait()
        require_extra("train", f"{self.name} has its tag. Training")
        while True:
            self._rejoin.clear()
            self.screening.tagged.clear()
            if held := self.screening.held_tag():
                try:
                    async with asyncio.timeout(3 * JOIN_INTERVAL):
                        await self._join(held[0])
                except PeerError as error:
                    if str(error) != self._refusal:
                        log.warning("%s could not join: %s", self.name, error)
                        self.screening.recheck.set()
                    self._joined, self._refusal = False, str(error)
                except TimeoutError:
                    log.info("%s is waiting for the coordinator", self.name)
                    self._joined = False
                    continue
            pause = JOIN_INTERVAL * random.uniform(0.75, 1.25)
            await race(wait_at_most(self._rejoin, pause), self.screening.tagged.wait())

    async def _join(self, tag: Signed) -> None:
        held = next(iter(self._ledger.models()), None)
        held = held if held and self._bench.cache.holds(held) else None
        welcome = await self.endpoint.ask(COORDINATOR, Join(tag, held), Welcome)
        self._joined, self._refusal = True, None
        self._ledger.witness(welcome.head, self._party.trust)
        for model in self._ledger.withdraw(welcome.withdrawn):
            log.warning("%s: the release %s is withdrawn. Do not use it", self.name, model)
            self._rejoin.set()
        if welcome.release and welcome.release.model.digest == held:
            self._released.set()
        elif welcome.release and self._deliveries.empty():
            self._deliveries.put_nowait(welcome.release)

    async def _take_releases(self) -> NoReturn:
        """Apart from joining, so that a slow download does not make the site absent."""
        while True:
            delivery = await self._deliveries.get()
            try:
                model = verify_release(delivery.record, self._party.trust).model
                if model != delivery.model.digest:
                    raise PeerError("the model is not the one in the release's record")
                await self._bench.download(self.endpoint.blobs, COORDINATOR, delivery.model)
            except PeerError as error:
                log.warning("%s could not take the release: %s", self.name, error)
                continue
            self._ledger.add_release(delivery.record, model)
            log.info("%s has the release: %s", self.name, self._bench.cache.path(model))
            self._bench.rest()  # A release ends a training.
            self._prune_cache()
            self._rejoin.set()

    def _prune_cache(self) -> None:
        """Not a cache that was named in the config: other agents may share it."""
        if self._config.cache is None and self._frozen:
            models = [self._ledger.pinned_encoder(), *self._ledger.models()[:KEPT_RELEASES]]
            in_use = [self._frozen, self._config.approved_encoder, *models]
            self._bench.cache.keep_only([*filter(None, in_use)])

    def _status(self) -> Status:
        held, figures = self.screening.held_tag(), {"releases": float(len(self._ledger.models()))}
        activity = (
            "Joined, and waiting for a turn" if self._joined else "Waiting for the coordinator"
        )
        if self._refusal and not self.screening.activity:
            activity = "Refused by the coordinator"
        elif self._orders:
            activity = f"Training in round {max(order.round for order in self._orders)}"
        elif held is None or (self.screening.activity and not self._joined):
            activity = self.screening.activity or "Without a tag"
        if held:
            figures["tag_expiry_timestamp_seconds"] = held[1].expires
            figures["images"] = sum(held[1].class_counts)
        problems = (self.screening.problem, self._refusal and f"Cannot join: {self._refusal}")
        return Status(activity, (*filter(None, problems),), figures=figures)

    async def _answer(self, sender: str, request: Content) -> Content:
        match request:
            case Train() if sender == COORDINATOR:
                self._start(request)
            case News() if sender == COORDINATOR:
                self._rejoin.set()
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
                self._frozen = order.frozen.digest
                await self._train(order, model)
        except (PeerError, TimeoutError) as error:
            log.warning("%s, round %d: %s", self.name, order.round, str(error) or "out of time")
        except OSError as error:
            self.endpoint.fail(error)

    async def _train(self, order: Train, model: bytes) -> None:
        try:
            if not (held := self.screening.held_tag()):
                raise PeerError("no valid tag")
            snapshot = self._ledger.blobs.require(held[1].dataset)
            delta = await self.learn(Learn(order.frozen.digest, model, snapshot, order.recipe))
        except (FedEDAuthError, RuntimeError, MemoryError) as error:  # torch raises the last two.
            log.error("%s cannot train in round %d: %s", self.name, order.round, error)
            # The cause stays here: it may name the lab's files.
            await self.endpoint.ask(COORDINATOR, Decline(order.round, "cannot train"), Done)
            return
        # A tag that was renewed meanwhile covers the same images, and has replaced the old one.
        latest = self.screening.held_tag()
        tag = latest[0] if latest and latest[1].dataset == held[1].dataset else held[0]
        with self.endpoint.blobs.offer(delta) as offer:
            update = Update(order.round, order.model.digest, tag, offer.to(COORDINATOR))
            await self.endpoint.ask(COORDINATOR, update, Done)
        log.info("%s: its update for round %d was delivered", self.name, order.round)

    async def learn(self, job: Learn) -> bytes:
        return await self._bench.do(job)
