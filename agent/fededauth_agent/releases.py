"""The releases that a site holds, and the one that it has pinned for inspection."""

import getpass
import logging
import time
from pathlib import Path

import msgspec

from fededauth_agent.config import AgentConfig
from fededauth_agent.ledger import received_releases, withdrawn_models
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import read_json, write_json
from fededauth_protocol.names import AGENT, Digest, date_of
from fededauth_protocol.party import Party
from fededauth_protocol.release import Rates, Release, read_release, verify_release, write_release
from fededauth_protocol.signed import Signed
from fededauth_protocol.state import BlobStore

log = logging.getLogger(__name__)

Loaded = tuple[Signed, Release, bytes]

_PINS_FILE = "pins.json"


class Pin(msgspec.Struct, frozen=True):
    model: Digest
    round: int
    time: float
    by: str


class Listed(msgspec.Struct, frozen=True):
    round: int
    created: float
    model: Digest
    pinned: bool
    withdrawn: bool
    rates: Rates


class Releases:
    """A pinned release is a copy of its own, which pruning the cache never touches."""

    def __init__(self, config: AgentConfig) -> None:
        self._state, self._cache = config.state, BlobStore(config.cache_folder)
        self.trust = Party(config.state, AGENT).trust
        self._withdrawn = withdrawn_models(config.state)

    def pins(self) -> list[Pin]:
        """Oldest first. The last one holds."""
        file = self._state / _PINS_FILE
        return read_json(file, list[Pin]) if file.exists() else []

    def listed(self) -> list[Listed]:
        """Newest first."""
        pinned = [pin.model for pin in self.pins()[-1:]]
        return [
            Listed(
                *(one.rounds, one.created, one.model),
                *(one.model in pinned, one.model in self._withdrawn, one.rates),
            )
            for _, one in self._held()
        ]

    def find(self, which: str | Path | None) -> Loaded:
        """By its round, the start of its digest, or its folder. Otherwise the newest."""
        if which is not None and (isinstance(which, Path) or Path(which).is_dir()):
            return self.standing(read_release(Path(which), self.trust))
        held = self._held()
        if which is None:
            if standing := [one for one in held if one[1].model not in self._withdrawn]:
                return self._load(*standing[0])
            lack = "only withdrawn releases" if held else "no release yet"
            raise InputError(f"{self._state} holds {lack}. Run the agent until a new one comes.")
        start = "sha256:" + which.lower().removeprefix("sha256:")
        by_digest = [one for one in held if len(start) > 12 and one[1].model.startswith(start)]
        named = [one for one in held if str(one[1].rounds) == which] or by_digest
        if len(named) != 1:
            raise InputError(f"{which!r} is not a folder, or one of `fededauth release list`.")
        return self.standing(self._load(*named[0]))

    def pinned(self) -> Loaded:
        """The first use pins the newest. After that, only `adopt` changes it."""
        if not (pins := self.pins()):
            first = self.adopt(None, "first use")
            log.info(
                "Pinned the release of round %d, made %s", first.rounds, date_of(first.created)
            )
            return self.pinned()
        loaded = read_release(self._folder(pins[-1].model), self.trust)
        if loaded[1].model != pins[-1].model:
            raise InputError(f"{self._folder(pins[-1].model)} is not the release that was pinned.")
        return loaded

    def in_use(self) -> Loaded:
        loaded = self.standing(self.pinned())
        if (newest := self._held()[0][1]).created > loaded[1].created:
            log.info(
                "The release of round %d is newer than the pinned one. To try it: "
                "fededauth release compare",
                newest.rounds,
            )
        return loaded

    def standing(self, loaded: Loaded) -> Loaded:
        if loaded[1].model in self._withdrawn:
            raise InputError(
                f"The coordinator has withdrawn the release of round {loaded[1].rounds}. Choose "
                "another with `fededauth release adopt`, and look again at the lots that it judged."
            )
        return loaded

    def adopt(self, which: str | Path | None, by: str | None) -> Release:
        record, release, model = self.find(which)
        write_release(self._folder(release.model), record, model)
        pin = Pin(release.model, release.rounds, time.time(), by or getpass.getuser())
        write_json(self._state / _PINS_FILE, [*self.pins(), pin])
        return release

    def _held(self) -> list[tuple[Signed, Release]]:
        """Those that came over the broker and are still in the cache, and all ever pinned."""
        copies = (self._state / "pinned").glob("*/release.json")
        held = {}
        for record in [*received_releases(self._state), *(read_json(f, Signed) for f in copies)]:
            try:
                release = verify_release(record, self.trust)
            except PeerError as error:
                raise InputError(f"{self._state} holds a release that is {error}.") from None
            if self._folder(release.model).exists() or self._cache.path(release.model).exists():
                held[release.model] = record, release
        return sorted(held.values(), key=lambda one: -one[1].created)

    def _load(self, record: Signed, release: Release) -> Loaded:
        if model := self._cache.find(release.model):
            return record, release, model
        return read_release(self._folder(release.model), self.trust)

    def _folder(self, model: Digest) -> Path:
        return self._state / "pinned" / model.removeprefix("sha256:")[:16]
