"""The coordinator's two steps, a round and a release. Each happens wholly or not at all."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable

import numpy as np
import torch

from fededauth_broker.tasks import Worker, race, wait_at_most
from fededauth_coordinator import history
from fededauth_coordinator.aggregation import GlobalModel, weight
from fededauth_coordinator.conduct import Entry, suspended
from fededauth_coordinator.config import CoordinatorConfig
from fededauth_coordinator.desk import Desk
from fededauth_coordinator.ledger import Ledger, Position
from fededauth_coordinator.referee import Outcome, Referee
from fededauth_coordinator.releases import make_release
from fededauth_coordinator.retraction import Kept, retract
from fededauth_coordinator.round import Contribution, Round
from fededauth_coordinator.validation import Examiner, Probe, Validation
from fededauth_models.classifier import starting_weights
from fededauth_models.deltas import encode
from fededauth_models.detector import Detector
from fededauth_protocol.blobs import Offer
from fededauth_protocol.errors import PeerError, ValidationFailedError
from fededauth_protocol.files import write_atomically
from fededauth_protocol.messages import JOIN_INTERVAL, Done, Train
from fededauth_protocol.release import MODEL_FILE, Release, read_release
from fededauth_protocol.tensors import pack, unpack

log = logging.getLogger(__name__)

CURVE_POINTS = 8


class Training:
    def __init__(self, config: CoordinatorConfig, ledger: Ledger, desk: Desk) -> None:
        self._config, self._ledger, self._desk = config, ledger, desk
        self._endpoint, trust = desk.station.endpoint, ledger.party.trust
        self._validation = Validation(config.validation, trust.subject)
        if ledger.position() is None:
            frozen, weights = starting_weights(config.training, trust.image_size)
            start = ledger.blobs.put(pack(frozen)), ledger.blobs.put(pack(weights))
            ledger.commit(0, start, time.time())
        self.reload()
        self.frozen = unpack(ledger.blobs.get(self.position.frozen))
        self._examiner = Examiner(self._validation.watched, self.frozen, self._model.weights)
        self._referee = Referee(config, self._examiner)
        self._threads, self.worker = config.threads or torch.get_num_threads(), Worker()

    @property
    def position(self) -> Position:
        position = self._ledger.position()
        assert position
        return position

    def reload(self) -> None:
        self._model = GlobalModel.from_bytes(self._ledger.blobs.get(self.position.checkpoint))

    async def run_round(self, frozen: Offer) -> bool:
        """Whether it counted. Run again, it asks the same of the same sites, if they are there."""
        rounds, position = self._config.rounds, self.position
        random = np.random.default_rng([rounds.seed, position.number + 1])
        updates, probe = await asyncio.gather(
            self._collect(position, frozen, random), self._examine(position, random.spawn(1)[0])
        )
        adopted = bool(updates) and await self._adopt(position, updates, probe)
        shutil.rmtree(self._desk.spool)
        return adopted

    async def _examine(self, position: Position, random: np.random.Generator) -> Probe | None:
        """While the sites train."""
        if position.done and position.done % max(1, self._config.rounds.count // CURVE_POINTS) == 0:
            await self._watch(position.number)
        if not self._config.defences.enabled:
            return None
        weights, number = self._model.weights, position.number + 1
        return await self._compute(1, self._examiner.probe, weights, number, random)

    async def _compute[**P, T](
        self, threads: int, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """What can wait for the sites takes one thread. If they are on this machine, too, more
        would spin for each other.
        """
        self.worker.submit(torch.set_num_threads, threads)
        return await self.worker.call(function, *args, **kwargs)

    async def _watch(self, number: int) -> None:
        metrics = await self._compute(1, self._examiner.watch, self._model.weights)
        self._ledger.add_validation(number, metrics)
        log.info("After round %d: accuracy %.3f, AUC %.3f", number, metrics.accuracy, metrics.auc)

    async def _collect(
        self, position: Position, frozen: Offer, random: np.random.Generator
    ) -> list[Contribution]:
        rounds, membership = self._config.rounds, self._desk.membership
        number, now, seconds = position.number + 1, time.time(), rounds.deadline_seconds
        chosen = membership.choose(number, rounds.cohort_size, rounds.quorum_size, now, random)
        cohort = {
            site: self._config.training.recipe(
                position.done / rounds.count, membership.images[site], int(random.integers(2**31))
            )
            for site in sorted(chosen)
        }
        precision = self._config.training.precision
        with self._endpoint.blobs.offer(pack(encode(self._model.weights, precision))) as model:
            round_ = Round(
                number, model.digest, cohort, rounds.quorum_size, now + seconds, membership
            )
            self._desk.open(round_, self._model.weights)
            calls = [
                self._call(site, Train(number, frozen.to(site), model.to(site), recipe, seconds))
                for site, recipe in cohort.items()
            ]
            await race(self._until_answered(round_), asyncio.sleep(seconds), *calls)
        self._desk.station.refresh()
        counted, dropped = round_.close(time.time())
        for site, reason in dropped.items():
            self._desk.refuse(site, "the part", reason)
        return counted

    async def _call(self, site: str, order: Train) -> None:
        """Never returns. The order is repeated, in case the agent has restarted meanwhile."""
        round_ = self._desk.round
        assert round_
        while True:
            try:
                if site in round_.awaited:
                    await self._endpoint.ask(site, order, Done)
            except PeerError as error:
                self._desk.refuse(site, "the part", str(error))
                round_.excuse(site, round_.number)
                self._desk.changed.set()
            await asyncio.sleep(JOIN_INTERVAL)

    async def _until_answered(self, round_: Round) -> None:
        while round_.awaited:
            self._desk.changed.clear()
            await wait_at_most(self._desk.changed, 60)

    async def _adopt(
        self, position: Position, updates: list[Contribution], probe: Probe | None
    ) -> bool:
        ledger, number = self._ledger, position.number + 1
        outcome = await self._compute(
            self._threads,
            self._referee.decide,
            self._model,
            updates,
            probe,
            ledger.suspicions(),
            ledger.recent_leans(),
        )
        if (model := outcome.model) is None:
            ledger.add_entries(outcome.entries)
            _log_conduct(outcome.entries)
            sites = [one.tag.site for one in outcome.counted]
            log.warning("The updates of %s are too few, or break the model", sites)
            return False
        checkpoint = await self.worker.call(lambda: ledger.blobs.put(model.to_bytes()))
        # A list may have come, or run out, while the worker was busy. Nothing is awaited from here.
        now = time.time()
        if self._desk.obstacle(now) or ledger.rollbacks_due():
            return False
        if any(self._desk.membership.fault(one.tag.site, one.signed_tag, now) for one in updates):
            return False
        blobs, shares = (position.frozen, checkpoint), self._shares(outcome)
        ledger.commit(number, blobs, now, outcome.counted, outcome.entries, shares)
        self._model = model
        _log_conduct(outcome.entries)
        log.info(
            "Round %d, %d of %d towards a release: %d updates",
            *(number, position.done + 1, self._config.rounds.count, len(outcome.counted)),
            extra={"round": number},
        )
        return True

    def _shares(self, outcome: Outcome) -> list[float]:
        """Only under FedAvg is an update's part in the model known, to be taken back."""
        if not (self._config.defences.enabled and self._config.rounds.rule == "fedavg"):
            return []
        weights = [weight(one, self._config.training.max_images) for one in outcome.counted]
        return [one / sum(weights) for one in weights]

    async def release(self) -> None:
        """Ends the training, with a release or with the reason why there is none."""
        ledger, number = self._ledger, self.position.number
        await self._watch(number)
        kept, trust = ledger.kept_updates(), ledger.party.trust
        last_good, head = history.latest_release(ledger.folder), ledger.head()
        offended, start = ledger.has_offences(), ledger.start()

        def prepare() -> tuple[str, list[str], Release | str]:
            whole = (one for one in kept if ledger.blobs.holds(one[4]))
            updates = [Kept(*one[:4], ledger.blobs.path(one[4])) for one in whole]
            weights, retracted = retract(
                updates,
                self._validation.watched,
                self.frozen,
                self._model.weights,
                self._config.training.server_momentum,
            )
            checkpoint = ledger.blobs.put(pack(weights))
            earlier = Detector.of(*read_release(last_good, trust)[1:]) if last_good else None
            pretrained = unpack(ledger.blobs.get(start))
            try:
                record, model = make_release(
                    *(self._config, trust, self._validation, self.frozen, pretrained, weights),
                    *(number, head, earlier),
                    alarmed=bool(retracted) or offended,
                )
            except ValidationFailedError as error:
                return checkpoint, retracted, str(error)
            write_atomically(history.release_folder(ledger.folder, number) / MODEL_FILE, model)
            return checkpoint, retracted, record

        checkpoint, retracted, outcome = await self._compute(self._threads, prepare)
        if self._desk.obstacle(time.time()) or ledger.rollbacks_due():
            return
        ledger.end_training(checkpoint, retracted, outcome)
        self.reload()
        if isinstance(outcome, str):
            log.error("%s", outcome)
        else:
            log.info("Released %s", history.release_folder(ledger.folder, number))


def _log_conduct(entries: list[Entry]) -> None:
    for one in entries:
        about = {"site": one.site, "round": one.round}
        if one.reason:
            text = "Round %d: left out the update of %s: %s"
            log.warning(text, one.round, one.site, one.reason, extra=about)
        if suspended({one.site: one.suspicion}):
            text = "Suspended %s. `fededauth coordinator conduct` has the evidence"
            log.warning(text, one.site, extra=about)
