"""Read a coordinator's state folder, whether or not it runs. No torch."""

from pathlib import Path

import msgspec

from fededauth_coordinator.conduct import Entry, suspended
from fededauth_protocol.messages import Influence
from fededauth_protocol.release import RECORD_FILE, Metrics
from fededauth_protocol.state import query

LAST_ROUND = "SELECT max(number) FROM rounds"
LEFT_OUT = "reason != '' AND suspicion > 0"
"""A reinstatement has a reason too, but leaves no suspicion."""
SUSPICIONS = "SELECT site, suspicion FROM (SELECT *, max(id) FROM conduct GROUP BY site)"


def read_conduct(folder: Path) -> dict[str, list[Entry]]:
    """Each site's record, oldest first."""
    records: dict[str, list[Entry]] = {}
    sql = "SELECT site, round, suspicion, lean, reason FROM conduct ORDER BY id"
    for row in query(folder, sql):
        records.setdefault(row[0], []).append(Entry(*row))
    return dict(sorted(records.items()))


def suspended_sites(folder: Path) -> set[str]:
    return suspended(dict(query(folder, SUSPICIONS)))


def retractions(folder: Path) -> dict[str, list[int]]:
    """For each site, the releases before which its updates were taken back."""
    found: dict[str, list[int]] = {}
    sql = "SELECT value, round FROM trainings, json_each(retracted) ORDER BY round"
    for site, number in query(folder, sql):
        found.setdefault(site, []).append(number)
    return found


def influence(folder: Path, site: str) -> Influence:
    """A release builds on all rounds before it, so one update reaches every later release."""
    sql = "SELECT number, undone FROM contributions JOIN rounds ON number = round WHERE site = ?"
    turns = query(folder, sql, site)
    first, first_undone = (min((n for n, u in turns if u == kind), default=None) for kind in (0, 1))
    trainings = query(
        folder, "SELECT round, undone, release NOT NULL, checkpoint NOT NULL FROM trainings"
    )

    def released(since: int | None, undone: int) -> tuple[int, ...]:
        return tuple(n for n, *rest, _ in trainings if since and n >= since and rest == [undone, 1])

    stored = [n for n, undone, _, kept in trainings if first and n < first and kept and not undone]
    safe_round = max(stored, default=0) if first else None
    return Influence(len(turns), first, released(first, 0), released(first_undone, 1), safe_round)


def release_folder(folder: Path, rounds: int) -> Path:
    return folder / "releases" / f"round-{rounds:06d}"


def latest_release(folder: Path) -> Path | None:
    return max((record.parent for record in folder.glob(f"releases/*/{RECORD_FILE}")), default=None)


def rounds_done(folder: Path) -> int:
    return sum(number or 0 for (number,) in query(folder, LAST_ROUND))


def rounds_by_site(folder: Path) -> dict[str, int]:
    return dict(query(folder, "SELECT site, count(*) FROM contributions GROUP BY site"))


def learning_curve(folder: Path) -> dict[int, Metrics]:
    rows = query(
        folder, "SELECT number, validation FROM rounds WHERE validation NOT NULL AND NOT undone"
    )
    return {number: msgspec.json.decode(text, type=Metrics) for number, text in sorted(rows)}
