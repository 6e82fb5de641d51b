"""A release: the trained detector as ONNX, and a record of it that the coordinator signs."""

from pathlib import Path
from typing import Literal

import msgspec

from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import read_json, write_atomically, write_json
from fededauth_protocol.names import COORDINATOR, Digest, Name, digest_of
from fededauth_protocol.signed import Document, Signed
from fededauth_protocol.trust import Trust

RECORD_FILE = "release.json"
MODEL_FILE = "model.onnx"

TriggerShape = Literal["patch", "veil", "overlay"]


class Metrics(msgspec.Struct, frozen=True):
    """Counterfeit is the positive class, called at a score of 0.5."""

    images: int
    accuracy: float
    precision: float
    recall: float
    f1: float
    auc: float
    log_loss: float


class TriggerResult(msgspec.Struct, frozen=True):
    """The shares of held-out counterfeits that pass with a trigger of this shape."""

    shape: TriggerShape
    before: float
    """With the first one found, before unlearning."""
    after: float
    """With the same one, in the release."""
    fresh: float
    """With one from a new search of the release."""


class TriggerSearch(msgspec.Struct, frozen=True):
    cycles: int
    counterfeits: int
    untriggered: float
    """The share that the release passes with no trigger."""
    triggers: tuple[TriggerResult, ...]


class Release(Document, frozen=True, tag="release/1"):
    federation: Name
    rounds: int
    created: float
    model: Digest
    weights: Digest
    image_size: int
    classes: tuple[str, ...]
    validation: Metrics
    audit: Signed
    """The head of the coordinator's log, which ends with this release."""
    trigger_search: TriggerSearch | None = None
    """None if it was switched off."""


def verify_release(record: Signed, trust: Trust) -> Release:
    release = trust.verify_past(record, COORDINATOR, Release)
    if release.federation != trust.federation:
        raise PeerError(f"a release of {release.federation}, not of {trust.federation}")
    return release


def write_release(folder: Path, record: Signed, model: bytes) -> None:
    """The record goes last: a folder that has one is complete."""
    write_atomically(folder / MODEL_FILE, model)
    write_json(folder / RECORD_FILE, record)


def read_release(folder: Path, trust: Trust) -> tuple[Signed, Release, bytes]:
    record = read_json(folder / RECORD_FILE, Signed)
    try:
        release = verify_release(record, trust)
    except PeerError as error:
        raise InputError(f"{folder / RECORD_FILE} is {error}.") from error
    model = (folder / MODEL_FILE).read_bytes()
    if digest_of(model) != release.model:
        raise InputError(f"{folder / MODEL_FILE} is not the model that the coordinator signed.")
    return record, release, model
