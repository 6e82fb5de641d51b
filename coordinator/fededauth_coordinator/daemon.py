"""The coordinator as a standing service: it trains, releases, rests, and trains on what is new."""

import asyncio
import logging
import time
from contextlib import closing, suppress
from typing import Literal

from fededauth_broker.tasks import race, wait_at_most
from fededauth_coordinator.config import CoordinatorConfig
from fededauth_coordinator.desk import Desk
from fededauth_coordinator.ledger import Ledger, Position
from fededauth_coordinator.training import Training
from fededauth_protocol.blobs import Offer
from fededauth_protocol.errors import PeerError, ValidationFailedError
from fededauth_protocol.messages import JOIN_INTERVAL, Done, News, Status
from fededauth_protocol.names import COORDINATOR, date_of
from fededauth_protocol.party import Party
from fededauth_protocol.tensors import pack

log = logging.getLogger(__name__)

_MAX_PAUSE = 30.0
_CONTACT_INTERVAL = 2.0


class Coordinator:
    def __init__(self, config: CoordinatorConfig) -> None:
        self._config = config
        self._ledger = ledger = Ledger(Party(config.state, COORDINATOR))
        self._desk = Desk(config, ledger, self._status)
        self._training = Training(config, ledger, self._desk)
        self.endpoint = self._desk.station.endpoint
        self._activity = "Starting"
        self._paused = False
        self._started = time.monotonic()
        self._gathered = False
        self._failed_rounds = 0
        self._news: asyncio.Task[None] | None = None

    async def run(self, until: Literal["release"] | None = None) -> None:
        """With a goal, it stops once no training is due and the sites present have the release."""
        frozen = self.endpoint.blobs.offer(pack(self._training.frozen))
        with closing(self._ledger), self._training.worker, frozen as offer:
            await race(self._desk.station.run(), self._serve(offer, until), self._note_contacts())

    async def _note_contacts(self) -> None:
        """Many at once: a write for each join would be a hundred a second from 1,000 sites."""
        while True:
            await asyncio.sleep(_CONTACT_INTERVAL)
            self._ledger.add_contacts(self._desk.contacts)
            self._desk.contacts.clear()

    async def _serve(self, frozen: Offer, until: str | None) -> None:
        trained = False
        while True:
            self._desk.changed.clear()
            obstacle = self._desk.obstacle(time.time())
            self._roll_back()
            position, self._paused = self._training.position, bool(obstacle)
            if obstacle:
                await self._wait(f"Paused: {obstacle}", logging.WARNING)
            elif position.done >= self._config.rounds.count:
                self._activity = f"Making the release of round {position.number}"
                await self._training.release()
                self._announce()
                trained = True
            elif rest := self._reason_to_rest(position):
                if until:
                    return await self._finish(position, linger=not trained)
                await self._wait(rest)
            elif shortage := self._shortage(position):
                await self._wait(shortage)
            else:
                await self._run_round(position, frozen)

    async def _wait(self, activity: str, level: int = logging.INFO) -> None:
        if activity != self._activity:
            self._activity = activity
            log.log(level, "%s", activity)
        await wait_at_most(self._desk.changed, 1)
        await asyncio.sleep(0.05)  # A thousand joins need not be looked at one by one.

    def _roll_back(self) -> None:
        for site in self._ledger.rollbacks_due():
            if (target := self._ledger.roll_back(site)) is not None:
                log.warning(
                    "Rolled back to round %d, before %s", target, site, extra={"site": site}
                )
                self._training.reload()
                self._announce()

    def _reason_to_rest(self, position: Position) -> str | None:
        if position.done or position.ended is None or self._ledger.is_training_wished():
            return None
        if not set(self._ledger.sites_with_news()) & set(self._desk.present()):
            return "Resting until a site brings new photos"
        resume = position.ended + 3600 * self._config.release.rest_hours
        return f"Resting until {date_of(resume)}" if time.time() < resume else None

    def _shortage(self, position: Position) -> str | None:
        """At a start it waits for more than a quorum, but after the first round not for ever."""
        rounds, present = self._config.rounds, len(self._desk.present())
        barred = len(self._desk.membership.suspended)
        impatient = position.number and time.monotonic() > self._started + rounds.deadline_seconds
        wanted = rounds.wait_for_sites or rounds.cohort_size
        self._gathered = self._gathered or bool(impatient) or present + barred >= wanted
        needed = rounds.quorum_size if self._gathered else wanted - barred
        return f"Waiting for {needed} sites with a tag" if present < needed else None

    async def _run_round(self, position: Position, frozen: Offer) -> None:
        number, count = position.number + 1, self._config.rounds.count
        self._activity = f"Round {number}, {position.done + 1} of {count} towards a release"
        if await self._training.run_round(frozen):
            self._failed_rounds = 0
        else:
            log.warning("Round %d changed nothing, and will be run again", number)
            self._failed_rounds += 1
            await asyncio.sleep(min(0.1 * 2 ** min(self._failed_rounds, 10), _MAX_PAUSE))

    def _announce(self) -> None:
        """Sites would learn of it with their next join. This spares them the wait."""

        async def tell(site: str) -> None:
            with suppress(PeerError, TimeoutError):
                async with asyncio.timeout(JOIN_INTERVAL):
                    await self.endpoint.ask(site, News(), Done)

        async def tell_all() -> None:
            await asyncio.gather(*map(tell, self._desk.lacking_release()))

        self._desk.offer_release()
        self._news = asyncio.create_task(tell_all())

    async def _finish(self, position: Position, *, linger: bool) -> None:
        if position.failure:
            raise ValidationFailedError(position.failure)
        self._activity = "Delivering the release"
        await asyncio.sleep(2 * JOIN_INTERVAL * linger)  # For sites to find it back.
        give_up = time.monotonic() + self._config.rounds.deadline_seconds
        while self._desk.lacking_release() and time.monotonic() < give_up:
            await asyncio.sleep(0.1)
        for site in self._desk.lacking_release():
            log.warning("%s did not take the release", site)
        await asyncio.sleep(0.2)  # Lets the last reply go out.

    def _status(self) -> Status:
        position, round_, now = self._training.position, self._desk.round, time.time()
        present, missing = self._desk.present(), self._desk.membership.absentees(now)
        awaited = sorted(round_.awaited) if round_ and round_.is_open else []
        for site in awaited:
            missing.setdefault(site, f"round {position.number + 1} is waiting for its update")
        figures = {
            "round": position.number,
            "rounds_since_release": position.done,
            "sites_present": len(present),
            "sites_suspended": len(self._desk.membership.suspended),
            "paused": self._paused,
        }
        if round_ and awaited:
            figures["round_cohort"] = len(round_.cohort)
            figures["round_deadline_timestamp_seconds"] = round(round_.deadline)
        return Status(
            self._activity,
            (position.failure,) if position.failure else (),
            missing,
            {name: float(value) for name, value in figures.items()},
            tuple(awaited),
        )
