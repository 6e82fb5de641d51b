"""Who belongs to a federation: the keys that every party pins, and the roster of sites."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import read_json, write_json
from fededauth_protocol.identity import Identity, Keys
from fededauth_protocol.names import ROLES, Name, check_name
from fededauth_protocol.signed import Document, Signed, sign
from fededauth_protocol.subject import DEFAULT_CLASSES, DEFAULT_IMAGE_SIZE, ImageSize, Subject

log = logging.getLogger(__name__)

TRUST_FILE = "trust.json"
ROSTER_FILE = "roster.json"


class Trust(msgspec.Struct, frozen=True, kw_only=True):
    """The content of `trust.json`. It holds nothing secret."""

    format: Literal[1] = 1
    federation: Name
    epoch: Annotated[int, msgspec.Meta(ge=1, lt=2**32)] = 1
    image_size: ImageSize = DEFAULT_IMAGE_SIZE
    classes: tuple[str, str] = DEFAULT_CLASSES
    operator: Identity
    authenticator: Identity
    coordinator: Identity

    def __post_init__(self) -> None:
        parties = (self.operator, self.authenticator, self.coordinator)
        for role, party in zip(ROLES, parties, strict=True):
            if party.name != role:
                raise InputError(f"The {role}'s identity must be named {role}, not {party.name}.")
        _require_distinct_keys(parties)
        _ = self.subject  # Checks the class names.

    @property
    def subject(self) -> Subject:
        return Subject(image_size=self.image_size, classes=self.classes)


class Roster(Document, frozen=True, tag="roster/1"):
    federation: Name
    serial: int
    sites: tuple[Identity, ...]


def found(
    folder: Path,
    name: str,
    operator: Keys,
    authenticator: Identity,
    coordinator: Identity,
    subject: Subject,
) -> Trust:
    """Write a new federation's trust file and its empty roster."""
    trust = Trust(
        federation=check_name(name),
        image_size=subject.image_size,
        classes=subject.classes,
        operator=operator.identity,
        authenticator=authenticator,
        coordinator=coordinator,
    )
    if (folder / TRUST_FILE).exists():
        if read_json(folder / TRUST_FILE, Trust) != trust:
            raise InputError(f"{folder} already holds another federation.")
        return trust
    write_json(folder / ROSTER_FILE, sign(operator, Roster(federation=name, serial=0, sites=())))
    write_json(folder / TRUST_FILE, trust)
    return trust


def admit(folder: Path, operator: Keys, newcomers: Iterable[Identity]) -> Roster:
    """Add sites to the roster in `folder` and sign it again."""
    trust = read_json(folder / TRUST_FILE, Trust)
    if operator.identity != trust.operator:
        raise InputError(f"These are not the keys of the operator of {trust.federation}.")
    old = read_roster(folder / ROSTER_FILE, trust)
    sites = {site.name: site for site in old.sites}
    for site in newcomers:
        if site.name in ROLES:
            raise InputError(f"A site cannot be named {site.name}.")
        if sites.setdefault(site.name, site) != site:
            raise InputError(f"The roster already has a site named {site.name}, with other keys.")
    _require_distinct_keys(
        [trust.operator, trust.authenticator, trust.coordinator, *sites.values()]
    )
    roster = Roster(federation=trust.federation, serial=old.serial + 1, sites=(*sites.values(),))
    write_json(folder / ROSTER_FILE, sign(operator, roster))
    return roster


def read_roster(path: Path, trust: Trust) -> Roster:
    try:
        roster = read_json(path, Signed).verify(trust.operator, Roster)
    except PeerError as error:
        raise InputError(f"{path} is {error}. Ask the operator for the current roster.") from error
    if roster.federation != trust.federation:
        raise InputError(f"{path} is the roster of {roster.federation}, not {trust.federation}.")
    return roster


class Sites(Mapping[str, Identity]):
    """The sites on a roster file. A newer file is picked up when an unknown name is asked for."""

    def __init__(self, path: Path, trust: Trust) -> None:
        self._path, self._trust = path, trust
        self._serial, self._modified = -1, -1
        self._sites: dict[str, Identity] = {}
        self._adopt(read_roster(path, trust))

    def __getitem__(self, name: str) -> Identity:
        if name not in self._sites:
            self._refresh()
        return self._sites[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sites)

    def __len__(self) -> int:
        return len(self._sites)

    def _refresh(self) -> None:
        with suppress(FileNotFoundError):  # It may be in the middle of being replaced.
            if (modified := self._path.stat().st_mtime_ns) != self._modified:
                self._modified = modified
                try:
                    self._adopt(read_roster(self._path, self._trust))
                except InputError as error:
                    log.warning("Keeping roster %d. %s", self._serial, error)

    def _adopt(self, roster: Roster) -> None:
        if roster.serial > self._serial:
            self._serial = roster.serial
            self._sites = {site.name: site for site in roster.sites}


def require_keys_of(party: Identity, folder: Path) -> Keys:
    """Load the keys in `folder`, which must be those that the federation pins for `party`."""
    keys = Keys.load(folder)
    if keys.identity != party:
        raise InputError(f"The keys in {folder} are not the {party.name}'s keys in the trust file.")
    return keys


def _require_distinct_keys(parties: Iterable[Identity]) -> None:
    holders: dict[bytes, str] = {}
    for party in parties:
        holder = holders.setdefault(party.signing_key, party.name)
        if holder != party.name:
            raise InputError(f"{holder} and {party.name} have the same key. Each makes its own.")
