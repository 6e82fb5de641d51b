"""Check one party's set-up, and name the fix for each fault."""

import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fededauth.parties import IMAGE_KEYS, Located, locate
from fededauth_authenticator.config import Policy
from fededauth_broker import diagnosis
from fededauth_broker.address import BrokerAddress
from fededauth_broker.diagnosis import Check, Result
from fededauth_broker.monitoring import expiries, read_status
from fededauth_broker.mosquitto import find_mosquitto
from fededauth_broker.server import BrokerConfig, require_port
from fededauth_coordinator.config import MIN_VALIDATION_PER_CLASS
from fededauth_models.folders import read_both_classes, read_folder
from fededauth_protocol.errors import FedEDAuthError, InputError, require_extra
from fededauth_protocol.names import OPERATOR, date_of
from fededauth_protocol.party import Party
from fededauth_protocol.state import is_in_use

ROOM = {"agent": 1e9, "authenticator": 2e9, "coordinator": 4e9}
"""Bytes that each role may come to need."""
_LEAST_ROOM = 2e8
_EXTRAS = {"agent": "train", "authenticator": "authenticator", "coordinator": "coordinator"}


def examine(file: Path) -> Iterator[Check]:
    try:
        located = locate(file)
        party = Party(located.config.state)
    except InputError as error:
        yield Check("config", "failed", f"{file} leads to no enrolled party", str(error))
        return
    yield Check("config", "ok", f"{party.name} of {party.trust.federation}")
    yield from _check_keys(party)
    yield _check_disk(located)
    if located.role in IMAGE_KEYS:
        yield _check_packages(located.role)
        yield _check_data(located, party)
    if isinstance(located.config, BrokerConfig):
        yield _check_server(located.config)
    else:
        yield from _check_network(party, located.config.broker)


def _check_keys(party: Party) -> Iterator[Check]:
    keys = [file for file in party.folder.glob("*.pem") if b"PRIVATE KEY" in file.read_bytes()]
    exposed = [str(file) for file in keys if file.stat().st_mode & 0o077]
    if exposed and sys.platform != "win32":
        yield Check("keys", "failed", "others can read them", f"chmod 600 {' '.join(exposed)}")
    else:
        yield Check("keys", "ok", party.keys.identity.fingerprint)
    for name, end, warning in expiries(party, now := time.time()):
        result: Result = "ok" if warning is None else "warning" if now < end else "failed"
        yield Check(name.replace("_", " "), result, f"until {date_of(end)}", warning or "")


def _check_disk(located: Located) -> Check:
    state = located.config.state
    free, wanted = shutil.disk_usage(state).free, ROOM.get(located.role, _LEAST_ROOM)
    detail, fix = f"{free / 1e9:.1f} GB free", f"Make {wanted / 1e9:g} GB of room for {state}."
    try:
        tempfile.TemporaryFile(dir=state).close()
    except OSError as error:
        return Check("disk", "failed", str(error), f"Run as the user who owns {state}.")
    if free < wanted:
        return Check("disk", "failed" if free < _LEAST_ROOM else "warning", detail, fix)
    return Check("disk", "ok", detail)


def _check_packages(role: str) -> Check:
    try:
        require_extra(_EXTRAS[role], "Training" if role == "agent" else f"The {role}")
    except FedEDAuthError as error:
        return Check("packages", "warning" if role == "agent" else "failed", "missing", str(error))
    return Check("packages", "ok", "installed")


def _check_data(located: Located, party: Party) -> Check:
    folder, subject = getattr(located.config, IMAGE_KEYS[located.role]), party.trust.subject
    try:
        if located.role == "coordinator":
            images = read_both_classes(folder, subject, MIN_VALIDATION_PER_CLASS)
        else:
            images = read_folder(folder, subject)
    except InputError as error:
        return Check("data", "failed", f"{folder} cannot be used", str(error))
    counts = zip(np.bincount(images.labels, minlength=2), subject.classes, strict=True)
    detail, least = ", ".join(f"{count} {name}" for count, name in counts), Policy().min_images
    if len(images) < least:
        return Check("data", "failed", detail, f"Put at least {least} photos into {folder}.")
    if images.skipped:
        first = images.skipped[0]
        fix = f"Mend or remove {len(images.skipped)} files, such as {first.file}: {first.reason}."
        return Check("data", "warning", detail, fix)
    return Check("data", "ok", detail)


def _check_server(config: BrokerConfig) -> Check:
    if find_mosquitto() is None:
        return Check("mosquitto", "failed", "not installed", "apt install mosquitto")
    try:
        if not is_in_use(config.state):
            require_port(config)
    except InputError as error:
        return Check("mosquitto", "failed", "it cannot listen", str(error))
    return Check("mosquitto", "ok", f"{config.host}:{config.port}")


def _check_network(party: Party, address: BrokerAddress) -> Iterator[Check]:
    route = list(diagnosis.check_route(address))
    yield from route
    if route[-1].result == "failed":
        return
    if party.name != OPERATOR and is_in_use(party.folder):
        fix = "Stop it to check access rules, packet size and clock: a broker takes one connection."
        yield Check("mqtt", "warning", f"it is running: {read_status(party.folder).activity}", fix)
        return
    session = diagnosis.check_session(party, address)
    yield from session
    if session[-1].name == "packet size":
        yield from diagnosis.check_peers(party, address)
