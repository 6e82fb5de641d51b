"""Every change to the coordinator's state, each one transaction with its audit entries."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from fededauth_coordinator import history
from fededauth_coordinator.conduct import HISTORY, Entry, suspended
from fededauth_coordinator.round import Contribution
from fededauth_coordinator.schema import SCHEMA
from fededauth_coordinator.shelf import file_releases
from fededauth_protocol import events
from fededauth_protocol.audit import AuditedState
from fededauth_protocol.errors import InputError
from fededauth_protocol.lists import List, Roster, TagList
from fededauth_protocol.names import Digest, check_line, digest_of
from fededauth_protocol.party import Party
from fededauth_protocol.release import Metrics, Release
from fededauth_protocol.signed import Signed, sign
from fededauth_protocol.state import json_text
from fededauth_protocol.tags import VerifiedTag

MAX_REFUSALS_PER_SITE = 1000
"""Older ones are dropped, so that a site cannot fill the disk."""
MAX_KEPT_UPDATES = 800
KEPT_CHECKPOINTS = 10
"""Of trainings' ends. A rollback to before the oldest goes to the pretrained start."""
_LAST_TRAINING = "SELECT max(round) FROM trainings WHERE NOT undone"
_FIRST_ROUND_AFTER = "SELECT min(number) FROM rounds WHERE NOT undone AND number > ?"
_WISH = "INSERT OR IGNORE INTO wishes SELECT coalesce(max(number), 0) FROM rounds"


@dataclass(frozen=True)
class Position:
    """Where training stands."""

    number: int
    """Of the last round that was run, undone or not."""
    done: int
    """Rounds since the last training ended."""
    frozen: Digest
    checkpoint: Digest
    ended: float | None
    """When the last training did."""
    failure: str | None


class Ledger(AuditedState):
    def __init__(self, party: Party, *, owner: bool = True) -> None:
        super().__init__(party, SCHEMA, owner=owner)
        if owner:
            file_releases(self.folder)

    def position(self) -> Position | None:
        execute = self.database.execute
        sql = "SELECT frozen, checkpoint FROM rounds WHERE NOT undone ORDER BY number DESC"
        if (last := execute(sql).fetchone()) is None:
            return None
        sql = "SELECT round, checkpoint, ended, failure FROM trainings WHERE NOT undone"
        end, start, *outcome = execute(f"{sql} ORDER BY 1 DESC").fetchone() or (0, None, None, None)
        (done,) = self.column("SELECT count(*) FROM rounds WHERE number > ? AND NOT undone", end)
        checkpoint = last[1] if done else start or last[1]
        return Position(self.last_round(), done, last[0], checkpoint, *outcome)

    def start(self) -> Digest:
        """The pretrained checkpoint, which is always kept."""
        (digest,) = self.column("SELECT checkpoint FROM rounds WHERE number = 0")
        return str(digest)

    def last_round(self) -> int:
        return self.column(history.LAST_ROUND)[0] or 0

    def commit(
        self,
        number: int,
        blobs: tuple[Digest, Digest],
        now: float,
        counted: Sequence[Contribution] = (),
        entries: Sequence[Entry] = (),
        shares: Sequence[float] = (),
    ) -> None:
        """The frozen weights and the checkpoint must be stored already.

        With `shares`, the updates are kept until the release.
        """
        execute, leans = self.database.execute, {entry.site: entry.lean for entry in entries}
        updates = tuple(events.Counted(one.tag.site, one.tag.serial, one.digest) for one in counted)
        with self.transaction():
            execute("INSERT INTO rounds VALUES (?, ?, ?, ?, NULL, 0)", (number, now, *blobs))
            for one in counted:
                self._add_tag(one.tag, one.signed_tag)
                row = (number, one.tag.site, one.tag.serial, one.digest)
                execute("INSERT INTO contributions VALUES (?, ?, ?, ?)", row)
            for one, share in zip(counted, shares, strict=False):
                one.file.replace(self.blobs.path(one.digest))
                kept = (one.tag.site, number, leans[one.tag.site], share, one.digest)
                execute("INSERT INTO kept VALUES (?, ?, ?, ?, ?)", kept)
            sql = "DELETE FROM kept WHERE rowid <= (SELECT max(rowid) FROM kept) - ?"
            execute(sql, (MAX_KEPT_UPDATES,))
            self._add_entries(entries)
            self.log(events.RoundClosed(number, blobs[1], updates), now)
        self._prune()

    def kept_updates(self) -> list[tuple[str, int, float, float, Digest]]:
        return self.database.execute("SELECT * FROM kept ORDER BY rowid").fetchall()

    def end_training(
        self, checkpoint: Digest, retracted: list[str], outcome: Release | str
    ) -> None:
        """`outcome` is the release's record, or says why there is none.

        The record gets the log's new head. The model must be in its release folder already.
        """
        number, record, failure = self.last_round(), None, None
        with self.transaction():
            if retracted:
                self.log(events.Retracted(number, tuple(retracted)))
            if isinstance(outcome, str):
                failure = outcome
                self.log(events.NotReleased(number, failure))
            else:
                self.log(events.Released(number, outcome.model))
                record = json_text(sign(self.party.keys, replace(outcome, audit=self.head())))
            (parent,) = self.column(f"SELECT coalesce(({_LAST_TRAINING}), 0)")
            rounds = (number, *self.column(_FIRST_ROUND_AFTER, parent), parent)
            row = (*rounds, time.time(), checkpoint, json_text(retracted), record, failure)
            self.database.execute("INSERT INTO trainings VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0)", row)
            self.database.execute("DELETE FROM kept")
            self.database.execute(
                "UPDATE trainings SET checkpoint = NULL WHERE round NOT IN "
                "(SELECT round FROM trainings WHERE NOT undone ORDER BY round DESC LIMIT ?)",
                (KEPT_CHECKPOINTS,),
            )
        file_releases(self.folder)
        self._prune()

    def rollbacks_due(self) -> list[str]:
        return self.column("SELECT site FROM revoked_sites WHERE rollback = 1 ORDER BY site")

    def roll_back(self, site: str) -> int | None:
        """Returns the round gone back to, unless the site has no part in the model."""
        target, execute = history.influence(self.folder, site).safe_round, self.database.execute
        with self.transaction():
            execute("UPDATE revoked_sites SET rollback = 2 WHERE site = ?", (site,))
            if target is not None:
                execute("UPDATE rounds SET undone = 1 WHERE number > ?", (target,))
                execute(
                    "UPDATE trainings SET undone = 1, checkpoint = NULL WHERE round > ?", (target,)
                )
                execute("DELETE FROM kept")
                execute(_WISH)
                self.log(events.RolledBack(site, target))
        file_releases(self.folder)
        self._prune()
        return target

    def withdrawn_models(self) -> tuple[Digest, ...]:
        """The latest 100."""
        sql = (
            "SELECT json_extract(json_extract(release, '$.text'), '$.model') FROM trainings "
            "WHERE undone AND release NOT NULL ORDER BY round DESC LIMIT 100"
        )
        return tuple(self.column(sql))

    def _prune(self) -> None:
        needed = self.column(
            "SELECT frozen FROM rounds WHERE number = 0 "
            "UNION SELECT checkpoint FROM rounds WHERE number = 0 "
            "UNION SELECT checkpoint FROM trainings WHERE checkpoint NOT NULL "
            "UNION SELECT delta FROM kept"
        )
        position = self.position()
        assert position
        self.blobs.keep_only({*needed, position.checkpoint})

    def wish_for_training(self) -> None:
        with self.transaction():
            self.database.execute(_WISH)

    def is_training_wished(self) -> bool:
        return bool(self.column(f"SELECT 1 FROM wishes WHERE round >= ({_LAST_TRAINING})"))

    def sites_with_news(self) -> list[str]:
        """Their images were first shown after the last training began, and not yet trained on."""
        ends = self.column("SELECT round FROM trainings WHERE NOT undone ORDER BY 1 DESC LIMIT 2")
        return self.column(
            "SELECT site FROM tags GROUP BY site, dataset HAVING min(shown) >= ? "
            "AND max(serial) = (SELECT max(serial) FROM tags AS own WHERE own.site = tags.site) "
            "AND NOT max((site, serial) IN (SELECT site, tag_serial FROM contributions))",
            self.column(_FIRST_ROUND_AFTER, (*ends, 0, 0)[1])[0],
        )

    def take_list(self, signer: str, held: List) -> None:
        execute, signed = self.database.execute, self.party.bulletin(signer).signed
        with self.transaction():
            execute("INSERT OR REPLACE INTO lists VALUES (?, ?)", (signer, held.serial))
            if isinstance(held, Roster):
                self.database.executemany(
                    "INSERT INTO revoked_sites VALUES (?, ?) "
                    "ON CONFLICT DO UPDATE SET rollback = max(rollback, excluded.rollback)",
                    [(site, one.roll_back) for site, one in held.revoked.items()],
                )
                digest = digest_of(signed.text.encode())
                self.log(events.RosterTaken(held.serial, held.expires, digest, (*held.revoked,)))
            elif isinstance(held, TagList):
                self.database.executemany(
                    "INSERT INTO revoked_tags VALUES (?, ?) "
                    "ON CONFLICT DO UPDATE SET up_to = max(up_to, excluded.up_to)",
                    held.revoked.items(),
                )
                self.log(events.TagListTaken(signed, signer))

    def table(self, name: str) -> dict[str, int]:
        """One of `lists`, `revoked_tags` and `revoked_sites`."""
        return dict(self.database.execute(f"SELECT * FROM {name}"))

    def add_tag(self, tag: VerifiedTag, signed: Signed) -> None:
        if not self._has_tag(tag):
            with self.transaction():
                self._add_tag(tag, signed)

    def _has_tag(self, tag: VerifiedTag) -> bool:
        sql = "SELECT 1 FROM tags WHERE (site, serial) = (?, ?)"
        return bool(self.column(sql, tag.site, tag.serial))

    def _add_tag(self, tag: VerifiedTag, signed: Signed) -> None:
        if not self._has_tag(tag):
            row = (tag.site, tag.serial, tag.dataset, self.last_round(), sum(tag.class_counts))
            self.database.execute("INSERT INTO tags VALUES (?, ?, ?, ?, ?, ?)", (*row, tag.expires))
            self.log(events.TagShown(signed, tag.site))

    def add_contacts(self, times: Mapping[str, float]) -> None:
        with self.database:
            self.database.executemany(
                "INSERT OR REPLACE INTO contacts VALUES (?, ?)", times.items()
            )

    def add_entries(self, entries: Sequence[Entry]) -> None:
        with self.transaction():
            self._add_entries(entries)

    def _add_entries(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._add_entry(entry)
            if entry.reason:
                barred = bool(suspended({entry.site: entry.suspicion}))
                self.log(events.LeftOut(entry.round, entry.site, entry.reason, barred))

    def _add_entry(self, entry: Entry) -> None:
        row = (*msgspec.structs.astuple(entry), time.time())
        self.database.execute("INSERT INTO conduct VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)

    def reinstate(self, site: str, by: str, reason: str) -> None:
        """The daemon may be running: it reads the records again before every round."""
        by, reason = check_line(by, "name"), check_line(reason, "reason")
        with self.transaction():
            if site not in suspended(self.suspicions()):
                raise InputError(f"{site!r} is not suspended.")
            note = f"reinstated by {by!r}: {reason!r}"
            self._add_entry(Entry(site, self.last_round(), 0.0, reason=note))
            self.log(events.Reinstated(site, by, reason))

    def suspicions(self) -> dict[str, float]:
        return dict(self.database.execute(history.SUSPICIONS))

    def has_offences(self) -> bool:
        """Whether a site has had two of its updates left out since the last training, and a
        quarter of them. Fewer are chance.
        """
        sql = (
            f"SELECT sum({history.LEFT_OUT}), count(*) FROM conduct "
            f"WHERE round > coalesce(({_LAST_TRAINING}), 0) GROUP BY site"
        )
        return any(left >= max(2, sent / 4) for left, sent in self.database.execute(sql))

    def recent_leans(self) -> list[float]:
        sql = "SELECT lean FROM conduct WHERE lean NOT NULL ORDER BY id DESC LIMIT ?"
        return self.column(sql, HISTORY)

    def add_validation(self, number: int, metrics: Metrics) -> None:
        with self.database:
            sql = "UPDATE rounds SET validation = ? WHERE number = ?"
            self.database.execute(sql, (json_text(metrics), number))

    def add_refusal(self, site: str, number: int, reason: str) -> None:
        with self.database:
            self.database.execute(
                "INSERT INTO refusals VALUES (NULL, ?, ?, ?, ?)",
                (time.time(), site, number, reason),
            )
            self.database.execute(
                "DELETE FROM refusals WHERE site = ?1 AND id <= "
                "(SELECT id FROM refusals WHERE site = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)",
                (site, MAX_REFUSALS_PER_SITE),
            )

    def serials(self) -> dict[str, int]:
        return dict(self.database.execute("SELECT site, max(serial) FROM tags GROUP BY site"))

    def last_turns(self) -> dict[str, int]:
        turns = "SELECT site, round FROM contributions UNION SELECT site, round FROM conduct"
        return dict(self.database.execute(f"SELECT site, max(round) FROM ({turns}) GROUP BY 1"))
