"""Who the owner of a state folder is, and whom it trusts. All of it can change while it runs."""

import logging
from contextlib import suppress
from pathlib import Path

from fededauth_protocol.envelope import Envelopes
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import read_json, write_json
from fededauth_protocol.identity import KEYS_FILE, NEXT_KEYS_FILE, Identity, Keys
from fededauth_protocol.lists import (
    ROSTER_FILE,
    TAG_LIST_STEM,
    Bulletin,
    List,
    Roster,
    file_of,
    kind_of,
)
from fededauth_protocol.names import AGENT, OPERATOR, role_of
from fededauth_protocol.signed import Signed
from fededauth_protocol.trust import TRUST_FILE, Trust

log = logging.getLogger(__name__)

_WATCHED = (KEYS_FILE, TRUST_FILE, ROSTER_FILE, TAG_LIST_STEM)


class Party:
    def __init__(self, folder: Path, role: str | None = None) -> None:
        """`role` is whose folder it must be."""
        self.folder = folder
        self.version = 0
        """Rises with every change."""
        self._lists: dict[str, tuple[List, Bulletin]] = {}
        self._load()
        if role and role != role_of(self.name):
            raise InputError(f"{folder} holds the keys of {self.name}, not of the {role}.")

    @property
    def name(self) -> str:
        return self.keys.name

    @property
    def lists(self) -> dict[str, List]:
        """By their signers."""
        return {signer: held for signer, (held, _) in self._lists.items()}

    def held[L: List](self, kind: type[L], signer: str = OPERATOR) -> L | None:
        found = self.lists.get(signer)
        return found if isinstance(found, kind) else None

    def bulletin(self, signer: str = OPERATOR) -> Bulletin:
        return self._lists[signer][1]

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
        kind = kind_of(bulletin.signer)
        offered = bulletin.verify(self.trust.following(bulletin.amendments), kind)
        held = self.lists.get(bulletin.signer)
        if held and offered.serial <= held.serial and offered != held:
            raise PeerError(f"number {offered.serial}, and number {held.serial} is already held")
        if offered != held:
            write_json(self.folder / file_of(bulletin.signer), bulletin)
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
        files = {signer: self.folder / file_of(signer) for signer in trust.list_signers}
        bulletins = {signer: read_json(f, Bulletin) for signer, f in files.items() if f.exists()}
        for signer, bulletin in bulletins.items():
            try:
                trust = trust.following(bulletin.amendments)
            except PeerError as error:
                raise InputError(f"{files[signer]} holds what is {error}.") from None
        if trust != stored:
            write_json(self.folder / TRUST_FILE, trust)
        self.keys, self.trust = self._current_keys(keys, trust), trust
        for signer, bulletin in bulletins.items():
            self._adopt(signer, bulletin)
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

    def _adopt(self, signer: str, bulletin: Bulletin) -> None:
        """The newest that the current keys vouch for. A retired key's list does not count."""
        candidates = [bulletin, *self._lists.pop(signer, ())[1:]]
        valid = []
        for one in (one for one in candidates if one.signer == signer):
            with suppress(PeerError):
                valid.append((one.verify(self.trust, kind_of(signer)), one))
        if valid:
            self._lists[signer] = max(valid, key=lambda pair: pair[0].serial)
        if not valid or self._lists[signer][1] != bulletin:
            log.warning(
                "Not using %s: it is outdated, or not signed by the %s of %s",
                *(self.folder / file_of(signer), signer, self.trust.federation),
            )

    def _peers(self) -> dict[str, Identity]:
        roster, trust = self.held(Roster), self.trust
        peers = trust.roles
        if self.name in trust.daemons:
            peers |= roster.sites if roster else {}
        elif role_of(self.name) == AGENT:
            peers = {
                one.name: one for one in (trust.authenticator_of(self.name), trust.coordinator)
            }
        return {name: identity for name, identity in peers.items() if name != self.name}

    def _stamps(self) -> list[tuple[int, int, int]]:
        stamps = []
        for path in sorted(self.folder.iterdir()):
            if not path.name.startswith(_WATCHED):
                continue
            with suppress(FileNotFoundError):
                found = path.stat()
                stamps.append((found.st_ino, found.st_mtime_ns, found.st_size))
        return stamps
