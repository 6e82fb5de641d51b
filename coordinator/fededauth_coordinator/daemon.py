"""The coordinator on the broker: rounds until the configured count, then a release."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

import numpy as np
import torch

from fededauth_broker.endpoint import Endpoint
from fededauth_broker.tasks import race, wait_at_most
from fededauth_coordinator.aggregation import GlobalModel, weight
from fededauth_coordinator.conduct import SUSPENSION, suspended
from fededauth_coordinator.config import CoordinatorConfig
from fededauth_coordinator.desk import Desk
from fededauth_coordinator.ledger import Ledger, latest_release, release_folder
from fededauth_coordinator.membership import Membership
from fededauth_coordinator.referee import Referee
from fededauth_coordinator.releases import make_release
from fededauth_coordinator.retraction import retract
from fededauth_coordinator.round import Contribution, Round
from fededauth_coordinator.validation import Examiner, Probe, Validation
from fededauth_models.classifier import starting_weights
from fededauth_models.deltas import encode
from fededauth_protocol.blobs import Offer
from fededauth_protocol.envelope import Envelopes
from fededauth_protocol.errors import PeerError
from fededauth_protocol.federation import Sites, Trust, require_keys_of
from fededauth_protocol.files import read_json
from fededauth_protocol.messages import JOIN_INTERVAL, Delivery, Done, Train
from fededauth_protocol.names import Digest
from fededauth_protocol.release import RECORD_FILE, read_release, write_release
from fededauth_protocol.signed import sign
from fededauth_protocol.tensors import pack

log = logging.getLogger(__name__)

T = TypeVar("T")

CURVE_POINTS = 8
_MAX_PAUSE = 30.0


class Coordinator:
    def __init__(self, config: CoordinatorConfig) -> None:
        self._config = config
        self._trust = trust = read_json(config.trust, Trust)
        self._keys = require_keys_of(trust.coordinator, config.state)
        sites = Sites(config.roster, trust)
        self._validation = Validation(config.validation, trust.subject)
        self._ledger = ledger = Ledger(config.state)
        latest = ledger.latest()
        if latest is None:
            frozen, weights = starting_weights(config.training, trust.image_size)
            latest = 0, frozen, GlobalModel(weights, {})
            ledger.start(*latest[1:])
        self._done, self._frozen, self._model = latest
        self._examiner = Examiner(self._validation.watched, self._frozen, self._model.weights)
        self._referee = Referee(config, self._examiner)
        self._worker = ThreadPoolExecutor(
            1,
            initializer=torch.set_num_threads,
            initargs=(config.threads or torch.get_num_threads(),),
        )
        self._membership = Membership(trust, sites, ledger.serials(), ledger.last_turns())
        self._desk = Desk(self._membership, ledger)
        self.endpoint = Endpoint(
            Envelopes(self._keys, trust, sites), config.broker, ledger.spool, self._desk.answer
        )
        self._desk.blobs = self.endpoint.blobs

    async def run(self) -> None:
        with closing(self._ledger), self._worker:
            await race(self.endpoint.run(), self._train_and_release())

    async def _train_and_release(self) -> None:
        rounds = self._config.rounds
        if self._done < rounds.count:
            await self._wait_for_sites(
                rounds.wait_for_sites or rounds.cohort_size, or_suspended=True
            )
            with self.endpoint.blobs.offer(pack(self._frozen)) as frozen:
                await self._train(frozen)
        folder = release_folder(self._config.state, self._done)
        if (folder / RECORD_FILE).exists():
            log.info("Training is done. Waiting for sites that lack the release")
            await asyncio.sleep(2 * JOIN_INTERVAL)
        else:
            await self._watch()
            last_good = latest_release(self._config.state)
            weights, _ = await self._work(
                retract,
                *(self._ledger.kept_updates(), self._validation.watched, self._frozen),
                *(self._model.weights, self._config.training.server_momentum),
            )
            record, model = await self._work(
                make_release,
                *(self._config, self._trust, self._validation, self._frozen, weights, self._done),
                last_good and read_release(last_good, self._trust)[2],
            )
            write_release(folder, sign(self._keys, record), model)
            log.info("Released %s: validation accuracy %.3f", folder, record.validation.accuracy)
        await self._deliver()

    async def _train(self, frozen: Offer) -> None:
        rounds, attempt = self._config.rounds, 0
        stride = max(1, rounds.count // CURVE_POINTS)
        while self._done < rounds.count:
            await self._wait_for_sites(rounds.quorum_size)
            random = np.random.default_rng([rounds.seed, self._done + 1, attempt])
            watch = self._done % stride == 0 and self._done > 0 and not attempt
            updates, probe = await asyncio.gather(
                self._collect(frozen, random), self._examine_base(watch, random.spawn(1)[0])
            )
            adopted = bool(updates) and await self._adopt(updates, probe, frozen.digest)
            shutil.rmtree(self._desk.spool)
            attempt = 0 if adopted else attempt + 1
            if not adopted:
                log.warning("Round %d changed nothing, and will be run again", self._done + 1)
                await asyncio.sleep(min(0.1 * 2 ** min(attempt, 10), _MAX_PAUSE))

    def _present(self) -> list[str]:
        """The records are read afresh, because another process may have reinstated a site."""
        self._membership.suspended = suspended(self._ledger.suspicions())
        return self._membership.present(time.time())

    async def _wait_for_sites(self, count: int, *, or_suspended: bool = False) -> None:
        reported = 0.0
        while True:
            present, barred = len(self._present()), self._membership.suspended
            if present + or_suspended * len(barred) >= count:
                return
            if time.time() > reported + 60:
                reported = time.time()
                log.info(
                    "Waiting for %d sites with a tag; %d have joined, and %d are suspended",
                    count,
                    present,
                    len(barred),
                )
            self._desk.changed.clear()
            await wait_at_most(self._desk.changed, 60)

    async def _examine_base(self, watch: bool, random: np.random.Generator) -> Probe | None:
        """While the sites train."""
        if watch:
            await self._watch()
        if not self._config.defences.enabled:
            return None
        return await self._work(self._examiner.probe, self._model.weights, self._done + 1, random)

    async def _collect(self, frozen: Offer, random: np.random.Generator) -> list[Contribution]:
        rounds, number, now = self._config.rounds, self._done + 1, time.time()
        chosen = self._membership.choose(
            number, rounds.cohort_size, rounds.quorum_size, now, random
        )
        cohort = {
            site: self._config.training.recipe(
                self._done / rounds.count,
                self._membership.images[site],
                int(random.integers(2**31)),
            )
            for site in sorted(chosen)
        }
        with self.endpoint.blobs.offer(pack(encode(self._model.weights))) as model:
            deadline = now + rounds.deadline_seconds
            round_ = Round(
                number, model.digest, cohort, rounds.quorum_size, deadline, self._membership
            )
            self._desk.open(round_, self._model.weights)
            calls = []
            for site, recipe in cohort.items():
                order = Train(
                    number, frozen.to(site), model.to(site), recipe, rounds.deadline_seconds
                )
                calls.append(self._call(site, order, round_))
            await race(self._until_answered(round_), *calls)
        counted, dropped = round_.close(time.time())
        for site, reason in dropped.items():
            self._desk.refuse(site, "the part", reason)
        return counted

    async def _call(self, site: str, order: Train, round_: Round) -> None:
        """Never returns. The order is repeated, in case the agent has restarted meanwhile."""
        while True:
            try:
                if site in round_.awaited:
                    await self.endpoint.ask(site, order, Done)
            except PeerError as error:
                self._desk.refuse(site, "the part", str(error))
                round_.excuse(site, round_.number)
                self._desk.changed.set()
            await asyncio.sleep(JOIN_INTERVAL)

    async def _until_answered(self, round_: Round) -> None:
        while round_.awaited and (seconds := round_.deadline - time.time()) > 0:
            self._desk.changed.clear()
            await wait_at_most(self._desk.changed, seconds)

    async def _adopt(
        self, updates: list[Contribution], probe: Probe | None, frozen: Digest
    ) -> bool:
        ledger = self._ledger
        outcome = await self._work(
            self._referee.decide,
            self._model,
            updates,
            probe,
            ledger.suspicions(),
            ledger.recent_leans(),
        )
        for entry in outcome.entries:
            if entry.reason:
                log.warning(
                    "Round %d: left out the update of %s: %s", entry.round, entry.site, entry.reason
                )
            if entry.suspicion >= SUSPENSION:
                log.warning(
                    "Suspended %s. `fededauth coordinator conduct` has the evidence", entry.site
                )
        if outcome.model is None:
            ledger.add_entries(outcome.entries)
            sites = [one.tag.site for one in outcome.counted]
            log.warning("The updates of %s are too few, or break the model", sites)
            return False
        self._model = outcome.model
        checkpoint = await self._work(lambda: ledger.blobs.put(self._model.to_bytes()))
        self._done += 1
        weights = [weight(one, self._config.training.max_images) for one in outcome.counted]
        keep = probe and self._config.rounds.rule == "fedavg"
        shares = [one / sum(weights) for one in weights] if keep else []
        ledger.commit(self._done, frozen, checkpoint, outcome.counted, outcome.entries, shares)
        log.info(
            "Round %d of %d: %d updates",
            self._done,
            self._config.rounds.count,
            len(outcome.counted),
        )
        return True

    async def _watch(self) -> None:
        number = self._done
        metrics = await self._work(self._examiner.watch, self._model.weights)
        self._ledger.add_validation(number, metrics)
        log.info("After round %d: accuracy %.3f, AUC %.3f", number, metrics.accuracy, metrics.auc)

    async def _deliver(self) -> None:
        record, _, model = read_release(release_folder(self._config.state, self._done), self._trust)

        async def deliver_to(site: str, offer: Offer) -> None:
            try:
                async with asyncio.timeout(self._config.rounds.deadline_seconds):
                    await self.endpoint.ask(site, Delivery(record, offer.to(site)), Done)
            except (PeerError, TimeoutError) as error:
                log.warning("%s did not take the release: %s", site, str(error) or "no reply")

        with self.endpoint.blobs.offer(model) as offer:
            present = self._present()
            await asyncio.gather(*(deliver_to(site, offer) for site in present))

    async def _work(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._worker, function, *arguments)
