"""What lets the same command resume a run: its settings and its cost so far."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from fededauth_models.listing import entries_of
from fededauth_protocol.errors import InputError
from fededauth_protocol.files import read_json, write_json
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.summary import Cost

_SETTINGS_FILE = "settings.json"
_COST_FILE = "cost.json"


def settings_of(scenario: Scenario) -> dict[str, object]:
    """As flat keys. Paths are left out: files may move, and their content is compared."""

    def flatten(prefix: str, table: dict[str, object]) -> Iterator[tuple[str, object]]:
        for key, value in table.items():
            if isinstance(value, dict):
                yield from flatten(f"{prefix}{key}.", value)
            elif value is not None:
                yield prefix + key, value

    encoded = msgspec.json.encode(scenario, enc_hook=lambda _: None)
    return dict(flatten("", msgspec.json.decode(encoded)))


def claim(folder: Path, settings: dict[str, object]) -> None:
    """Take a new folder, or one that holds this very run. Nothing else is ever overwritten."""
    if (folder / _SETTINGS_FILE).exists():
        old = read_json(folder / _SETTINGS_FILE, dict[str, object])
        if changed := [key for key in settings | old if settings.get(key) != old.get(key)]:
            raise InputError(
                f"{folder} holds a run that differs in: {', '.join(changed)}. Choose another --out."
            )
    elif folder.exists() and entries_of(folder):
        raise InputError(f"{folder} is not empty, and holds no run. Choose another --out.")
    else:
        write_json(folder / _SETTINGS_FILE, settings)


@contextmanager
def metered(folder: Path, started: tuple[float, float]) -> Iterator[Cost]:
    cost = read_json(folder / _COST_FILE, Cost) if (folder / _COST_FILE).exists() else Cost()
    try:
        yield cost
    finally:
        cost.wall_s = round(cost.wall_s + time.monotonic() - started[0], 1)
        cost.cpu_s = round(cost.cpu_s + cpu_seconds() - started[1], 1)
        write_json(folder / _COST_FILE, cost)


def cpu_seconds() -> float:
    """Of this process, and of every descendant that has been waited for."""
    return sum(os.times()[:4])
