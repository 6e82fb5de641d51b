"""Which sites hold a valid tag and are present, and whose turn it is. No I/O."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from fededauth_protocol.errors import PeerError
from fededauth_protocol.identity import Identity
from fededauth_protocol.messages import JOIN_INTERVAL
from fededauth_protocol.names import date_of
from fededauth_protocol.signed import Signed
from fededauth_protocol.tags import VerifiedTag, verify_tag
from fededauth_protocol.trust import Trust

ABSENT_AFTER = 4 * JOIN_INTERVAL
_FIRST_REST = 10
_REVOKED = "the operator has revoked the site"


class _Join(NamedTuple):
    tag: Signed | None
    time: float
    until: float


class Membership:
    def __init__(
        self,
        trust: Trust,
        sites: Mapping[str, Identity],
        serials: Mapping[str, int] | None = None,
        last_turns: Mapping[str, int] | None = None,
    ) -> None:
        self._trust, self._sites = trust, sites
        self._serials = dict(serials or {})
        self._last_turns = dict(last_turns or {})
        self.suspended: Collection[str] = ()
        self.images: dict[str, int] = {}
        self.refused: dict[str, str] = {}
        """Why a site's last join was."""
        self._revoked_sites: Collection[str] = ()
        self._revoked_tags: Mapping[str, int] = {}
        self._joins: dict[str, _Join] = {}
        self._failures: Counter[str] = Counter()
        self._rests_until: dict[str, int] = {}

    def follow(
        self,
        trust: Trust,
        sites: Mapping[str, Identity],
        revoked_sites: Collection[str],
        revoked_tags: Mapping[str, int],
        now: float,
    ) -> dict[str, str]:
        """Take new keys and lists. Returns the sites that they throw out, and why."""
        self._trust, self._sites = trust, sites
        self._revoked_sites, self._revoked_tags = revoked_sites, revoked_tags
        faults = {site: self.fault(site, one.tag, now) for site, one in self._joins.items()}
        barred = {site: fault for site, fault in faults.items() if fault}
        self._joins = {site: one for site, one in self._joins.items() if site not in barred}
        self.refused |= barred
        return barred

    def verify(self, site: str, signed: Signed | None, now: float) -> VerifiedTag:
        if site in self._revoked_sites:
            raise PeerError(_REVOKED)
        if site not in self._sites:
            raise PeerError("the site is not on the roster")
        tag = verify_tag(signed, self._trust, self._sites[site], now)
        if tag.serial <= self._revoked_tags.get(site, -1):
            raise PeerError("the authenticator has revoked the tag")
        if tag.serial < self._serials.get(site, 0):
            raise PeerError("replayed tag: a newer one has replaced it")
        return tag

    def fault(self, site: str, signed: Signed | None, now: float) -> str | None:
        try:
            self.verify(site, signed, now)
        except PeerError as error:
            return str(error)
        return None

    def join(self, site: str, signed: Signed | None, now: float) -> VerifiedTag:
        tag = self.verify(site, signed, now)
        self._serials[site] = tag.serial
        self.images[site] = sum(tag.class_counts)
        self._joins[site] = _Join(signed, now, min(now + ABSENT_AFTER, tag.expires))
        return tag

    def present(self, now: float) -> list[str]:
        joined = (site for site, one in self._joins.items() if now < one.until)
        return sorted(site for site in joined if site not in self.suspended)

    def absentees(self, now: float) -> dict[str, str]:
        """Each site on the roster that is not present, and why."""
        absent = {}
        for site in sorted(self._sites.keys() - self.present(now)):
            if site in self._revoked_sites:
                absent[site] = _REVOKED
            elif site in self.suspended:
                absent[site] = "suspended for its updates"
            elif site in self.refused:
                absent[site] = self.refused[site]
            elif site in self._joins:
                absent[site] = f"silent since {date_of(self._joins[site].time)}"
            elif site in self._serials:
                absent[site] = "silent since the coordinator started"
            else:
                absent[site] = "it has never joined: it is not running, or has no tag"
        return absent

    def choose(
        self, number: int, size: int, quorum: int, now: float, random: np.random.Generator
    ) -> frozenset[str]:
        """At random among those who have waited longest, so that turns are even but cohorts vary.

        A site that is resting after a failure is called only to make up the quorum.
        """
        present = sorted(
            random.permutation(self.present(now)).tolist(),
            key=lambda site: self._last_turns.get(site, 0),
        )
        resting = [site for site in present if self._rests_until.get(site, 0) >= number]
        fresh = [site for site in present if self._rests_until.get(site, 0) < number]
        # As many draws whoever rests, so that a round that is run again gives the same recipes.
        order = random.permutation(min(len(present), 2 * size))
        chosen = [fresh[index] for index in order if index < len(fresh)][:size]
        resting.sort(key=self._failures.__getitem__)
        return frozenset(chosen + resting[: max(0, quorum - len(chosen))])

    def took_part(self, site: str, number: int, *, delivered: bool) -> None:
        """Each failure in a row doubles the rest, so that one site cannot hold up many rounds."""
        self._last_turns[site] = number
        if delivered:
            del self._failures[site]
            self._rests_until.pop(site, None)
        else:
            self._rests_until[site] = number + _FIRST_REST * 2 ** min(self._failures[site], 10)
            self._failures[site] += 1
