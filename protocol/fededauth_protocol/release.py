"""A release: the trained detector as ONNX, and a record of it that the coordinator signs."""

from pathlib import Path

import msgspec

from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.federation import Trust
from fededauth_protocol.files import read_json, write_atomically, write_json
from fededauth_protocol.names import Digest, Name, digest_of
from fededauth_protocol.signed import Document, Signed

RECORD_FILE = "release.json"
MODEL_FILE = "model.onnx"


class Metrics(msgspec.Struct, frozen=True):
    """Counterfeit is the positive class, called at a score of 0.5."""

    images: int
    accuracy: float
    precision: float
    recall: float
    f1: float
    auc: float
    log_loss: float


class Release(Document, frozen=True, tag="release/1"):
    federation: Name
    rounds: int
    created: float
    model: Digest
    weights: Digest
    image_size: int
    classes: tuple[str, ...]
    validation: Metrics


def verify_release(record: Signed, trust: Trust) -> Release:
    release = record.verify(trust.coordinator, Release)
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
