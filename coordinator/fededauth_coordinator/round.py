"""One round, as a state machine with no I/O: who may speak, what counts, and when it is over."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fededauth_coordinator.membership import Membership
from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import Recipe, Update
from fededauth_protocol.names import Digest
from fededauth_protocol.signed import Signed
from fededauth_protocol.tags import VerifiedTag


@dataclass(frozen=True)
class Contribution:
    """An update whose tag, round and form were checked. Aggregation takes nothing else."""

    tag: VerifiedTag
    signed_tag: Signed
    recipe: Recipe
    digest: Digest
    file: Path


@dataclass
class Round:
    number: int
    base_model: Digest
    cohort: Mapping[str, Recipe]
    quorum: int
    deadline: float
    membership: Membership
    _accepted: dict[str, Contribution] = field(default_factory=dict)
    _excused: set[str] = field(default_factory=set)
    is_open: bool = True

    @property
    def awaited(self) -> frozenset[str]:
        return frozenset(self.cohort) - self._accepted.keys() - self._excused

    def admit(self, site: str, update: Update, now: float) -> VerifiedTag:
        """The checks that need no tensors. Run before the pull, and again after it."""
        tag = self.membership.verify(site, update.tag, now)
        if update.round != self.number or not self.is_open:
            raise PeerError(f"for round {update.round}, which is not open")
        if update.base_model != self.base_model:
            raise PeerError("trained from another model")
        if site not in self.cohort:
            raise PeerError("the site is not in this round's cohort")
        if site not in self.awaited:
            raise PeerError("replayed: the site has already answered in this round")
        if now > self.deadline:
            raise PeerError("after the deadline")
        return tag

    def accept(self, site: str, update: Update, file: Path, now: float) -> None:
        tag = self.admit(site, update, now)
        assert update.tag is not None
        self._accepted[site] = Contribution(
            tag, update.tag, self.cohort[site], update.delta.digest, file
        )

    def excuse(self, site: str, number: int) -> None:
        """Stop waiting for a site. An old message, replayed by the broker, excuses nobody."""
        if number == self.number and site in self.awaited:
            self._excused.add(site)

    def close(self, now: float) -> tuple[list[Contribution], dict[str, str]]:
        """What counts, in site order, and why other sites dropped out. Without a quorum, nothing.

        Tags are checked again, because one may have run out or been revoked since its update came.
        """
        self.is_open = False
        dropped = dict.fromkeys(sorted(self.awaited), "no update by the deadline")
        counted = []
        for site, contribution in sorted(self._accepted.items()):
            if fault := self.membership.fault(site, contribution.signed_tag, now):
                dropped[site] = fault
            else:
                counted.append(contribution)
        for site in self.cohort:
            delivered = site in self._accepted
            self.membership.took_part(site, self.number, delivered=delivered)
        return counted if len(counted) >= self.quorum else [], dropped
