"""Which sites hold a valid tag and are present, and whose turn it is. No I/O."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from fededauth_protocol.errors import PeerError
from fededauth_protocol.federation import Trust
from fededauth_protocol.identity import Identity
from fededauth_protocol.messages import JOIN_INTERVAL
from fededauth_protocol.signed import Signed
from fededauth_protocol.tags import VerifiedTag, verify_tag

ABSENT_AFTER = 4 * JOIN_INTERVAL
_FIRST_REST = 10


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
        self._present_until: dict[str, float] = {}
        self._failures: Counter[str] = Counter()
        self._rests_until: dict[str, int] = {}

    def verify(self, site: str, signed: Signed | None, now: float) -> VerifiedTag:
        if site not in self._sites:
            raise PeerError("the site is not on the roster")
        tag = verify_tag(signed, self._trust, self._sites[site], now)
        if tag.serial < self._serials.get(site, 0):
            raise PeerError("replayed tag: a newer one has replaced it")
        return tag

    def join(self, site: str, signed: Signed | None, now: float) -> VerifiedTag:
        tag = self.verify(site, signed, now)
        self._serials[site] = tag.serial
        self.images[site] = sum(tag.class_counts)
        self._present_until[site] = min(now + ABSENT_AFTER, tag.expires)
        return tag

    def present(self, now: float) -> list[str]:
        joined = (site for site, until in self._present_until.items() if now < until)
        return sorted(site for site in joined if site not in self.suspended)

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
        fresh = [site for site in present if site not in set(resting)]
        chosen = random.permutation(fresh[: 2 * size]).tolist()[:size]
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
