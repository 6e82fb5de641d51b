"""Find the sites that keep teaching one and the same thing, and lean while they do. No I/O.

Honest updates are all but orthogonal, since each follows other images. Updates that plant a
trigger share its direction, turn after turn and site after site. Labs with one camera or one maker
may share something too, but they do not lean.
"""

from collections.abc import Sequence

import numpy as np
from scipy.stats import median_abs_deviation

from fededauth_protocol.tensors import Array

NEAR = 2
"""Updates fewer rounds apart than this answer much the same model, so they are not compared."""
FIRST, FURTHER = 6.0, 4.5
"""In standard deviations: what starts a group, and the echo of the group that adds a site."""
FEW = 8.0
"""In place of `FIRST`, if the group stays under three sites. A maker's chips can echo that much."""
_LEAST_ECHO = 3.5
_LEAN_ALONE = 2.0
"""A few hard images make an honest site echo itself, so one site alone must clearly lean."""
_ONCE = 0.6
"""What counts of an echo between just two updates: among many sites, some share a hard image."""
_FEWEST_SITES = 5


def echoing(cosines: Array, sites: Sequence[str], rounds: Array, leans: Array) -> list[str]:
    """All four are by update. Two sites start a group, or one by itself, if echo + lean / 2 is
    over `FIRST`. Both are sums over their updates, as z-scores among all sites.
    """
    names, owner = np.unique(sites, return_inverse=True)
    member, compared = np.eye(len(names))[owner], np.abs(rounds[:, None] - rounds) >= NEAR
    moved = cosines.diagonal() > 0  # A first step, from a blank head, changes no convolution.
    compared &= moved[:, None] & moved
    if not compared.any():
        return []
    pairs = member.T @ compared @ member
    echo = member.T @ (compared * cosines) @ member / np.sqrt(pairs.clip(1))
    own = np.eye(len(names), dtype=bool)  # Every site echoes itself a little.
    noise = _deviation(cosines[compared])  # A few sites can be closer together by chance.
    for kind in (own & (pairs > 0), ~own & (pairs > 0)):
        echo[kind] = _standardised(echo[kind], noise)
    echo[pairs == 1] *= _ONCE
    turns, total = member.sum(0), member.T @ _standardised(leans).clip(-3, 3)
    lean = (total[:, None] + total) / np.sqrt((turns[:, None] + turns) * (1 + own))
    evidence = np.where((echo > _LEAST_ECHO) & (lean > 0), echo + lean / 2, 0)
    group = (evidence > FIRST).any(1)
    while group.any():
        joining = ~group & (echo[:, group].sum(1) > FURTHER * np.sqrt(group.sum()))
        if not joining.any():
            break
        group |= joining
    if group.sum() < 3 and evidence.max() < FEW:
        return []
    if group.sum() == 1 and lean[group, group] < _LEAN_ALONE:
        return []
    return list(map(str, names[group]))


def _standardised(values: Array, least_deviation: float = 0) -> Array:
    if len(values) < _FEWEST_SITES:
        return np.zeros_like(values)
    scaled: Array = (values - np.median(values)) / max(_deviation(values), least_deviation, 1e-12)
    return scaled


def _deviation(values: Array) -> float:
    return float(median_abs_deviation(values, scale="normal"))
