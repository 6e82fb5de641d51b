"""The folders in which the coordinator keeps its releases."""

import shutil
from pathlib import Path

import msgspec

from fededauth_coordinator.history import release_folder
from fededauth_protocol.files import write_json
from fededauth_protocol.release import RECORD_FILE
from fededauth_protocol.state import query


def file_releases(state: Path) -> None:
    """Bring the folders into line with the database. A crash may have come in between."""
    sql = "SELECT round, release, undone FROM trainings WHERE release NOT NULL"
    for number, record, undone in query(state, sql):
        folder = release_folder(state, number)
        if folder.exists() and not (folder / RECORD_FILE).exists():
            write_json(folder / RECORD_FILE, msgspec.json.decode(record))
        if folder.exists() and undone:
            (state / "withdrawn").mkdir(exist_ok=True)
            folder.rename(state / "withdrawn" / folder.name)
    for folder in state.glob("releases/round-*"):
        if not (folder / RECORD_FILE).exists():
            shutil.rmtree(folder)
