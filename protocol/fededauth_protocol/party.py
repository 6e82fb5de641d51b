"""Who the owner of a state folder is, and whom it trusts. All of it can change while it runs."""

import logging
from contextlib import suppress
from pathlib import Path

from fededauth_protocol.envelope import Envelopes
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import read_json, write_json
from fededauth_protocol.identity import KEYS_FILE, NEXT_KEYS_FILE, Identity, Keys
from fededauth_protocol.lists import Bulletin, L, List, Roster, TagList
from fededauth_protocol.names import AUTHENTICATOR, COORDINATOR, OPERATOR, RESERVED
from fededauth_protocol.signed import Signed
from fededauth_protocol.trust import TRUST_FILE, Trust

log = logging.getLogger(__name__)

_KINDS: dict[str, type[List]] = {kind.SIGNER: kind for kind in (Roster, TagList)}
_WATCHED = (KEYS_FILE, TRUST_FILE, Roster.FILE, TagList.FILE)


class Party:
    def __init__(self, folder: Path, role: str | None = None) -> None:
        """`role` is whose folder it must be: a reserved name, or "site"."""
        self.folder = folder
        self.version = 0
        """Rises with every change."""
        self._lists: dict[type[List], tuple[List, Bulletin]] = {}
        self._load()
        if role and role != (self.name if self.name in RESERVED else "site"):
            raise InputError(f"{folder} holds the keys of {self.name}, not of the {role}.")

    @property
    def name(self) -> str:
        return self.keys.name

    def held(self, kind: type[L]) -> L | None:
        found = self._lists.get(kind, (None,))[0]
        return found if isinstance(found, kind) else None

    def bulletin(self, kind: type[List]) -> Bulletin:
        return self._lists[kind][1]

    def refresh(self) -> None:
        """Take up what another process has installed. A faulty file changes nothing."""
        if self._stamps() != self._seen:
            try:
                self._load()
            except InputError as error:
                log.warning("Going on with the keys and lists in hand. %s", error)

    def amend(self, amendment: Signed) -> None:
        write_json(self.folder / TRUST_FILE, self.trust.amended(amendment))
        self._load()

    def take(self, bulletin: Bulletin) -> List:
        """Keep a list, unless a newer one is held."""
        if (kind := _KINDS.get(bulletin.signer)) is None:
            raise PeerError("not a list")
        offered = bulletin.verify(self.trust.following(bulletin.amendments), kind)
        held = self.held(kind)
        if held and offered.serial <= held.serial and offered != held:
            raise PeerError(f"number {offered.serial}, and number {held.serial} is already held")
        if offered != held:
            write_json(self.folder / kind.FILE, bulletin)
            self._load()
        return offered

    def _load(self) -> None:
        self._seen = self._stamps()
        keys = Keys.load(self.folder)
        if not (self.folder / TRUST_FILE).exists():
            raise InputError(
                f"{keys.name} is not enrolled yet. Install the operator's answer to its request: "
                f"fededauth enrol install {keys.name}.grant.json"
            )
        stored = trust = read_json(self.folder / TRUST_FILE, Trust)
        files = {kind: self.folder / kind.FILE for kind in _KINDS.values()}
        bulletins = {kind: read_json(f, Bulletin) for kind, f in files.items() if f.exists()}
        for kind, bulletin in bulletins.items():
            try:
                trust = trust.following(bulletin.amendments)
            except PeerError as error:
                raise InputError(f"{files[kind]} holds what is {error}.") from None
        if trust != stored:
            write_json(self.folder / TRUST_FILE, trust)
        self.keys, self.trust = self._current_keys(keys, trust), trust
        for kind, bulletin in bulletins.items():
            self._adopt(kind, bulletin)
        self.envelopes = Envelopes(self.keys, trust, self._peers())
        self.version += 1

    def _current_keys(self, keys: Keys, trust: Trust) -> Keys:
        """A role's next keys come into use with the amendment that names them."""
        pinned = trust.roles.get(keys.name, keys.identity)
        if pinned == keys.identity:
            return keys
        if not Keys.promote(self.folder, pinned):
            raise InputError(
                f"The keys in {self.folder} are not those that {trust.federation} has for its "
                f"{keys.name}. Restore {KEYS_FILE} or {NEXT_KEYS_FILE} from a later backup."
            )
        return Keys.load(self.folder)

    def _adopt(self, kind: type[List], bulletin: Bulletin) -> None:
        """The newest that the current keys vouch for. A retired key's list does not count."""
        candidates = [bulletin, *self._lists.pop(kind, ())[1:]]
        valid = []
        for one in candidates:
            with suppress(PeerError):
                valid.append((one.verify(self.trust, kind), one))
        if valid:
            self._lists[kind] = max(valid, key=lambda pair: pair[0].serial)
        if not valid or self._lists[kind][1] != bulletin:
            log.warning(
                "Not using %s: it is outdated, or not signed by the %s of %s",
                *(self.folder / kind.FILE, kind.SIGNER, self.trust.federation),
            )

    def _peers(self) -> dict[str, Identity]:
        roster = self.held(Roster)
        peers = self.trust.roles
        if self.name in (AUTHENTICATOR, COORDINATOR):
            peers |= roster.sites if roster else {}
        else:
            del peers[OPERATOR]
        return {name: identity for name, identity in peers.items() if name != self.name}

    def _stamps(self) -> list[tuple[int, int, int]]:
        stamps = []
        for name in _WATCHED:
            with suppress(FileNotFoundError):
                found = (self.folder / name).stat()
                stamps.append((found.st_ino, found.st_mtime_ns, found.st_size))
        return stamps
