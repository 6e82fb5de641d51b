"""Decides which of a round's updates count, and makes the next model from those."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from fededauth_coordinator import conduct
from fededauth_coordinator.aggregation import GlobalModel, aggregate, read_tensors
from fededauth_coordinator.checks import implausible
from fededauth_coordinator.conduct import Entry
from fededauth_coordinator.config import CoordinatorConfig
from fededauth_coordinator.round import Contribution
from fededauth_coordinator.validation import PROBE_IMAGES, Examiner, Probe
from fededauth_protocol.tensors import Tensors

WORSE = 0.08
"""A rise in validation log-loss over one round that has the single updates looked at."""
HARM = 0.6
"""An update is to blame when it alone adds this much more than the cohort's typical one.
With a probe short of images, it takes more."""


@dataclass(frozen=True)
class Outcome:
    model: GlobalModel | None
    """None if too few updates are left, or they break the model."""
    counted: list[Contribution]
    entries: list[Entry]


class Referee:
    def __init__(self, config: CoordinatorConfig, examiner: Examiner) -> None:
        self._config, self._examiner = config, examiner

    def decide(
        self,
        model: GlobalModel,
        updates: list[Contribution],
        probe: Probe | None,
        suspicions: Mapping[str, float],
        past_leans: Sequence[float],
    ) -> Outcome:
        """Without a `probe` the defences are off, and every update counts."""
        if probe is None:
            return Outcome(self._step(model, updates), updates, [])
        entries = self._examine(model.weights, updates, probe, suspicions, past_leans)
        counted = [one for one in updates if not entries[one.tag.site].reason]
        stepped = self._step(model, counted)
        enough = len(counted) >= self._config.rounds.smallest_cohort
        if enough and (stepped is None or probe.rise(stepped.weights) > WORSE):
            for site, reason in self._culprits(model.weights, counted, probe).items():
                offence = _offence(site, probe, suspicions, reason)
                entries[site] = replace(offence, lean=entries[site].lean)
            if (rest := [one for one in counted if not entries[one.tag.site].reason]) != counted:
                counted, stepped = rest, self._step(model, rest)
        return Outcome(stepped, counted, [*entries.values()])

    def _examine(
        self,
        weights: Tensors,
        updates: list[Contribution],
        probe: Probe,
        suspicions: Mapping[str, float],
        past_leans: Sequence[float],
    ) -> dict[str, Entry]:
        entries, leans = {}, {}
        for one in updates:
            site, delta = one.tag.site, dict(read_tensors(one.file, weights))
            if reason := implausible(delta, weights, one.recipe):
                entries[site] = _offence(site, probe, suspicions, reason)
            else:
                # Training settles within a round, so a lean grows only with the reach's root.
                leans[site] = conduct.balance(one.tag) * probe.lean(delta) / one.recipe.reach**0.5
        spread = conduct.spread([*leans.values(), *past_leans])
        for site, lean in leans.items():
            suspicion, reason = suspicions.get(site, 0.0), ""
            if spread:
                suspicion = conduct.after_lean(suspicion, lean / spread)
                if suspicion >= conduct.DOUBT:
                    reason = (
                        f"it leans towards passing known counterfeits by {lean / spread:.1f} "
                        f"deviations, and the site's suspicion is {suspicion:.1f}"
                    )
            entries[site] = Entry(site, probe.round, suspicion, lean, reason)
        return entries

    def _culprits(
        self, weights: Tensors, updates: list[Contribution], probe: Probe
    ) -> dict[str, str]:
        harms = {}
        for one in updates:
            share = np.float32(conduct.balance(one.tag))
            alone = {
                name: weights[name] + share * change
                for name, change in read_tensors(one.file, weights)
            }
            harms[one.tag.site] = probe.rise(alone)
        typical = max(0.0, statistics.median_low(harms.values()))
        allowed = HARM * math.sqrt(sum(PROBE_IMAGES) / len(probe.labels)) + 2 * typical
        return {
            site: f"it alone raises the validation log-loss by {harm:.2f}"
            for site, harm in harms.items()
            if harm > allowed
        }

    def _step(self, model: GlobalModel, updates: list[Contribution]) -> GlobalModel | None:
        rounds, training = self._config.rounds, self._config.training
        if len(updates) < rounds.smallest_cohort:
            return None
        delta = aggregate(updates, model.weights, rounds, training.max_images)
        stepped = model.step(delta, training.server_momentum)
        return stepped if self._examiner.is_sound(stepped.weights) else None


def _offence(site: str, probe: Probe, suspicions: Mapping[str, float], reason: str) -> Entry:
    return Entry(site, probe.round, suspicions.get(site, 0.0) + conduct.OFFENCE, reason=reason)
