"""What the dashboard shows. It reads the coordinator's folder and nothing beside it."""

import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fededauth_broker.monitoring import read_status
from fededauth_coordinator import history
from fededauth_coordinator.membership import ABSENT_AFTER
from fededauth_protocol.errors import InputError
from fededauth_protocol.files import read_json
from fededauth_protocol.identity import KEYS_FILE
from fededauth_protocol.lists import ROSTER_FILE, Roster, read_list
from fededauth_protocol.messages import Status
from fededauth_protocol.names import COORDINATOR
from fededauth_protocol.release import Metrics, Release
from fededauth_protocol.signed import Signed
from fededauth_protocol.state import is_in_use, query
from fededauth_protocol.trust import TRUST_FILE, Trust

PAGE = 50
"""Rows of a table."""
STATES = ("awaited", "suspended", "revoked", "refused", "absent", "never joined", "present")
"""In the order in which sites are listed."""


@dataclass(frozen=True)
class Site:
    name: str
    state: str
    note: str
    tag: str
    expires: float | None
    images: int | None
    contact: float | None
    updates: int
    left_out: int


@dataclass(frozen=True)
class Training:
    round: int
    first: int
    parent: int
    ended: float
    state: str
    failure: str | None
    release: Release | None
    updates: int
    sites: list[str]
    retracted: list[str]


@dataclass(frozen=True)
class Board:
    federation: str
    now: float
    running: bool
    status: Status
    rounds: int
    states: dict[str, int]
    sites: list[Site]
    """Those that the search and the state leave."""
    curve: dict[int, Metrics]
    refusals: list[tuple[float, str, int, str]]
    trainings: list[Training]


def state_folder(folder: Path) -> Path:
    """A coordinator's own, or the one in a run."""
    state = folder / COORDINATOR if (folder / COORDINATOR).is_dir() else folder
    others = query(state, "SELECT 1 FROM sqlite_master WHERE name = 'decisions'")
    if others or not all((state / file).exists() for file in (TRUST_FILE, KEYS_FILE, ROSTER_FILE)):
        raise InputError(f"{folder} is neither a run nor an enrolled coordinator's state folder.")
    return state


def read_board(folder: Path, search: str = "", state: str = "") -> Board:
    trust, now, running = read_json(folder / TRUST_FILE, Trust), time.time(), is_in_use(folder)
    status = read_status(folder) if running else Status("Not running")
    sites = _sites(folder, read_list(folder, trust, Roster), status, now, running)
    counts, search = Counter(site.state for site in sites), search.strip().lower()
    shown = [site for site in sites if search in site.name and state in ("", site.state)]
    refusals = query(
        folder,
        "SELECT * FROM (SELECT time, site, round, reason FROM refusals UNION ALL "
        "SELECT time, site, round, reason FROM conduct WHERE reason != '') "
        "WHERE instr(site, ?1) OR ?1 = '' ORDER BY time DESC LIMIT ?2",
        *(search, PAGE),
    )
    return Board(
        *(trust.federation, now, running, status, history.rounds_done(folder)),
        states={name: counts[name] for name in STATES if counts[name]},
        sites=sorted(shown, key=lambda site: (STATES.index(site.state), site.name)),
        curve=history.learning_curve(folder),
        refusals=refusals,
        trainings=_trainings(folder),
    )


def _sites(folder: Path, roster: Roster, status: Status, now: float, running: bool) -> list[Site]:
    sql = "SELECT site, max(serial), expires, images FROM tags GROUP BY site"
    tags = {site: rest for site, *rest in query(folder, sql)}
    contacts = dict(query(folder, "SELECT site, time FROM contacts"))
    revoked_tags = dict(query(folder, "SELECT site, up_to FROM revoked_tags"))
    sql = f"SELECT site, count(*) FROM conduct WHERE {history.LEFT_OUT} GROUP BY site"
    left_out, updates = dict(query(folder, sql)), history.rounds_by_site(folder)
    suspended, awaited, sites = history.suspended_sites(folder), set(status.awaited), []
    for name in roster.sites:
        (serial, expires, images), contact = tags.get(name, (None,) * 3), contacts.get(name)
        tag = "valid"
        if serial is None:
            tag = "none shown"
        elif serial <= revoked_tags.get(name, -1) or name in roster.revoked:
            tag = "revoked"
        elif expires <= now:
            tag = "expired"
        heard = running and contact is not None and now < contact + ABSENT_AFTER
        known = (contact or serial) is not None
        holds = {
            "awaited": name in awaited,
            "suspended": name in suspended,
            "revoked": name in roster.revoked,
            "refused": heard and name in status.missing,
            "absent": known and (not running or name in status.missing),
            "never joined": not known,
            "present": True,
        }
        state = next(filter(holds.get, STATES))
        note = status.missing.get(name, "") if state == "refused" else ""
        counts = (updates.get(name, 0), left_out.get(name, 0))
        sites.append(Site(name, state, note, tag, expires, images, contact, *counts))
    return sites


def _trainings(folder: Path) -> list[Training]:
    """The newest first."""
    sql = "SELECT round, first, parent, ended, failure, release, retracted, undone FROM trainings"
    trainings, current = [], True
    for *rounds, ended, failure, record, retracted, undone in query(
        folder, f"{sql} ORDER BY round DESC LIMIT ?", PAGE
    ):
        signed = record and msgspec.json.decode(record, type=Signed)
        state = "not released" if failure else "withdrawn" if undone else "replaced"
        if current and state == "replaced":
            state, current = "current", False
        turns = query(
            folder,
            "SELECT site, count(*) FROM contributions WHERE round BETWEEN ?2 AND ?1 GROUP BY site",
            *rounds[:2],
        )
        trainings.append(
            Training(
                *(rounds[0], rounds[1], rounds[2], ended, state, failure),
                release=msgspec.json.decode(signed.text, type=Release) if signed else None,
                updates=sum(count for _, count in turns),
                sites=[site for site, _ in turns],
                retracted=msgspec.json.decode(retracted),
            )
        )
    return trainings
