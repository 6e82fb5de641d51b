"""Check audit logs offline, against every signed head in reach."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fededauth_protocol import events
from fededauth_protocol.audit import HEAD_FILE, HEADS_FOLDER, LOG_FILE, START, Entry, Head, line_of
from fededauth_protocol.errors import AuditError, InputError, PeerError
from fededauth_protocol.files import read_json
from fededauth_protocol.lists import TagList
from fededauth_protocol.names import AUTHENTICATORS, COORDINATOR, OPERATOR, Digest, digest_of
from fededauth_protocol.release import MODEL_FILE, RECORD_FILE, Release, read_release
from fededauth_protocol.signed import Signed
from fededauth_protocol.tags import Tag
from fededauth_protocol.trust import TRUST_FILE, Trust

MAX_LINE_BYTES = 4 << 20
_LOGGERS = (COORDINATOR, *AUTHENTICATORS)
_RELEASES = ("", "release/", "releases/*/", "withdrawn/*/")


@dataclass
class ReleaseReport:
    round: int
    model: Digest
    updates: int
    sites: list[str]
    withdrawn: bool = False


@dataclass
class Report:
    fingerprints: dict[str, Digest]
    entries: dict[str, int] = field(default_factory=dict)
    heads: int = 0
    releases: list[ReleaseReport] = field(default_factory=list)
    restores: list[float] = field(default_factory=list)


def verify(folder: Path, trust_file: Path | None = None, witnesses: Sequence[Path] = ()) -> Report:
    """`folder` is a role's state, or a run. A witness is a site's state, a release or a head."""
    if not folder.is_dir():
        raise InputError(f"The folder {folder} does not exist.")
    places = [folder / role for role in _LOGGERS if (folder / role / TRUST_FILE).exists()]
    places = [folder] if (folder / LOG_FILE).exists() or not places else places
    if not any((place / file).exists() for place in places for file in (LOG_FILE, HEAD_FILE)):
        raise InputError(
            f"{folder} holds no {LOG_FILE}. Give a run, or the state folder of the authenticator "
            "or the coordinator."
        )
    home = folder if (folder / TRUST_FILE).exists() else places[0]
    trust = read_json(trust_file or home / TRUST_FILE, Trust)
    audit = _Audit(trust)
    for witness in witnesses:
        if not audit.gather(witness):
            raise InputError(f"{witness} holds no release, and no head of a log.")
    for place in {folder, *places, *folder.glob("sites/*/")}:
        audit.gather(place)
    for place in places:
        audit.read(place)
    if places != [folder]:
        audit.require_all_logs()
    return audit.report


class _Audit:
    """The coordinator's log is read first: it holds heads and tags of the authenticators'."""

    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self.report = Report({name: one.fingerprint for name, one in trust.roles.items()})
        self._heads: dict[str, dict[tuple[int, Digest], str]] = {role: {} for role in trust.daemons}
        self._releases: dict[tuple[int, Digest], tuple[Path, Digest]] = {}
        self._history = _History(trust, self.report)

    def gather(self, place: Path) -> bool:
        files = [place] if place.is_file() else []
        files += [*place.glob(f"{HEADS_FOLDER}/*.json")]
        files += [file for where in _RELEASES for file in place.glob(where + RECORD_FILE)]
        for file in files:
            try:
                signed = read_json(file, Signed)
                if file.name == RECORD_FILE:
                    self._note_release(file, signed)
                else:
                    self._note(signed, str(file))
            except (PeerError, InputError) as error:
                raise AuditError(f"{file} cannot be a witness: {error}") from None
        return bool(files)

    def _note_release(self, file: Path, signed: Signed) -> None:
        if file.with_name(MODEL_FILE).exists():
            read_release(file.parent, self._trust)
        release = self._trust.verify_past(signed, COORDINATOR, Release)
        head = self._note(release.audit, str(file))
        self._releases[head.entries, release.model] = file, head.digest

    def _note(self, signed: Signed, source: str) -> Head:
        head = verify_head(signed, self._trust)
        self._heads[head.role].setdefault((head.entries, head.digest), source)
        return head

    def read(self, place: Path) -> None:
        path = place / LOG_FILE
        if not path.exists() and not (place / HEAD_FILE).exists():
            return  # It never started. Any head of its log will show otherwise.
        try:
            role = self._note(read_json(place / HEAD_FILE, Signed), str(place / HEAD_FILE)).role
        except (PeerError, InputError) as error:
            raise AuditError(f"{place / HEAD_FILE} cannot vouch for the log: {error}") from None
        if not path.exists():
            raise AuditError(f"{path} is missing.")
        digests, restores = [START], len(self.report.restores)
        for entry, digest in read_log(path, role, self._trust):
            digests.append(digest)
            try:
                self._history.follow(entry)
            except PeerError as error:
                raise AuditError(f"{path}, line {entry.number}: {error}.") from None
            if isinstance(entry.event, events.Released):
                self._releases.pop((entry.number, entry.event.model), None)
        restored = len(self.report.restores) > restores
        for (entries, digest), source in self._heads[role].items():
            if digests[entries : entries + 1] != [digest]:
                fault = "was cut short" if entries >= len(digests) else "was rewritten"
                cause = " It was restored from a backup, which can explain that." * restored
                raise AuditError(f"{path} {fault}: {source} saw its entry {entries}.{cause}")
        self.report.entries[role] = len(digests) - 1
        self.report.heads += len(self._heads[role])
        if role == COORDINATOR:
            for file, _ in self._releases.values():
                raise AuditError(f"{file} is a release that {path} does not record.")
            for head in self._history.heads:
                self._note(head, f"a tag list in {path}")
        elif unlogged := self._history.unlogged_tags[role]:
            site, serial = min(unlogged.values())
            raise AuditError(f"{path} does not record tag {serial} of {site}, which was used.")

    def require_all_logs(self) -> None:
        for role in self._heads:
            if role not in self.report.entries and self._heads[role]:
                source = next(iter(self._heads[role].values()))
                raise AuditError(f"The {role}'s log is missing: {source} saw it.")


def verify_head(signed: Signed, trust: Trust) -> Head:
    for role in reversed(trust.daemons):
        try:
            head = trust.verify_past(signed, role, Head)
        except PeerError:
            continue
        if (head.federation, head.role) == (trust.federation, role):
            return head
    raise PeerError(f"not a head of a log of {trust.federation}")


def read_log(path: Path, role: str, trust: Trust) -> Iterator[tuple[Entry, Digest]]:
    with path.open("rb") as file:
        try:
            yield from read_lines(iter(lambda: file.readline(MAX_LINE_BYTES), b""), role, trust)
        except PeerError as error:
            raise AuditError(f"{path}, {error}.") from None


def read_lines(lines: Iterable[bytes], role: str, trust: Trust) -> Iterator[tuple[Entry, Digest]]:
    """Each entry, with the digest of its line."""
    previous = START
    for number, line in enumerate(lines, 1):
        try:
            signed = msgspec.json.decode(line, type=Signed)
            entry = trust.verify_past(signed, role, Entry)
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError, PeerError:
            raise PeerError(f"line {number}: not an entry that the {role} signed") from None
        if line != line_of(signed):
            raise PeerError(f"line {number}: its spacing or line ending was changed")
        if (entry.federation, entry.number, entry.previous) != (trust.federation, number, previous):
            raise PeerError(f"line {number}: entry {entry.number} does not follow the one before")
        previous = digest_of(line)
        yield entry, previous


class _History:
    """Plays a log again, to see that each update had a valid tag when its round closed."""

    def __init__(self, trust: Trust, report: Report) -> None:
        self._trust, self._report = trust, report
        self._tags: dict[tuple[str, int], Tag] = {}
        self._revoked_sites: set[str] = set()
        self._revoked_tags: dict[str, int] = {}
        self._lists_expire = dict.fromkeys(trust.list_signers, 0.0)
        self._rounds: dict[int, list[str]] = {}
        self.heads: list[Signed] = []
        self.unlogged_tags: dict[str, dict[str, tuple[str, int]]] = {
            role: {} for role in trust.daemons
        }

    def follow(self, entry: Entry) -> None:
        match event := entry.event:
            case events.Restored():
                self._report.restores.append(entry.time)
            case events.Decided():
                self.unlogged_tags[self._trust.authenticator_of(event.site).name].pop(
                    event.document.text, None
                )
            case events.RosterTaken():
                self._revoked_sites.update(event.revoked)
                self._lists_expire[OPERATOR] = event.expires
            case events.TagListTaken():
                if event.signer not in self._trust.list_signers[1:]:
                    raise PeerError("a tag list that is no authenticator's")
                taken = self._trust.verify_past(event.tag_list, event.signer, TagList)
                for site, serial in taken.revoked.items():
                    self._revoked_tags[site] = max(serial, self._revoked_tags.get(site, 0))
                self._lists_expire[event.signer] = taken.expires
                self.heads.append(taken.head)
            case events.TagShown():
                signer = self._trust.authenticator_of(event.site).name
                tag = self._trust.verify_past(event.tag, signer, Tag)
                if tag.site != event.site:
                    raise PeerError(f"the tag of {tag.site} is logged as another site's")
                self._tags[tag.site, tag.serial] = tag
                self.unlogged_tags[signer][event.tag.text] = tag.site, tag.serial
            case events.RoundClosed():
                self._close(event, entry.time)
            case events.Released():
                sites = [site for of_round in self._rounds.values() for site in of_round]
                release = ReleaseReport(event.round, event.model, len(sites), sorted(set(sites)))
                self._report.releases.append(release)
            case events.RolledBack():
                self._rounds = {n: one for n, one in self._rounds.items() if n <= event.to_round}
                for release in self._report.releases:
                    release.withdrawn |= release.round > event.to_round

    def _close(self, event: events.RoundClosed, now: float) -> None:
        sites = [update.site for update in event.updates]
        if event.round in self._rounds or len(set(sites)) < len(sites):
            raise PeerError(f"round {event.round} counts something twice")
        if sites and not now < min(self._lists_expire.values()):
            raise PeerError(f"round {event.round} closed without current lists")
        for update in event.updates:
            tag = self._tags.get((update.site, update.tag))
            if not (
                tag
                and tag.federation == self._trust.federation
                and now < tag.expires
                and tag.site not in self._revoked_sites
                and tag.serial > self._revoked_tags.get(tag.site, 0)
            ):
                raise PeerError(f"round {event.round} counts {update.site} without a valid tag")
        self._rounds[event.round] = sites
