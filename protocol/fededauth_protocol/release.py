"""A release: the trained detector as ONNX, and a record of it that the coordinator signs."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta

from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import read_json, write_atomically, write_json
from fededauth_protocol.names import COORDINATOR, Digest, Name, digest_of
from fededauth_protocol.signed import Document, Signed
from fededauth_protocol.trust import Trust

RECORD_FILE = "release.json"
MODEL_FILE = "model.onnx"
MAX_MODEL_BYTES = 1 << 30

TriggerShape = Literal["patch", "veil", "overlay"]
Views = Literal[1, 2, 4, 8]
Flaw = Literal["blank", "blurred", "glare", "unfamiliar"]
"""Why a photo cannot be assessed."""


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
    alarmed: bool
    """Whether there was a sign of a backdoor, so that unlearning had its full strength."""
    counterfeits: int
    untriggered: float
    """The share that the release passes with no trigger."""
    triggers: tuple[TriggerResult, ...]


class Share(msgspec.Struct, frozen=True):
    """`count` of `total`, with Wilson's 95% interval."""

    count: Annotated[int, Meta(ge=0)]
    total: Annotated[int, Meta(ge=1)]
    low: float
    high: float

    def __str__(self) -> str:
        share = f"{self.count / self.total:.1%} ({self.low:.1%} to {self.high:.1%})"
        return f"{self.count} of {self.total}: {share}"

    @classmethod
    def of(cls, count: int, total: int) -> Self:
        z2 = 1.96**2
        middle = (count + z2 / 2) / (total + z2)
        reach = math.sqrt(z2 * (count * (total - count) / total + z2 / 4)) / (total + z2)
        return cls(count, total, max(0.0, middle - reach), min(1.0, middle + reach))


class Rates(msgspec.Struct, frozen=True):
    """How labelled photos fared. A photo is flagged at a score of 0.5, assessable or not."""

    right: Share
    sound_flagged: Share | None
    sound_suspect: Share | None
    counterfeits_flagged: Share | None
    counterfeits_suspect: Share | None
    unassessed: Share

    def named(self) -> list[tuple[str, Share]]:
        shares = {
            "Right": self.right,
            "Sound photos flagged": self.sound_flagged,
            "Sound photos suspect": self.sound_suspect,
            "Counterfeits flagged": self.counterfeits_flagged,
            "Counterfeits suspect": self.counterfeits_suspect,
            "Photos not assessable": self.unassessed,
        }
        return [(name, share) for name, share in shares.items() if share]


class Scoring(msgspec.Struct, frozen=True):
    """How the model's output becomes a score and a verdict."""

    views: Views
    doubt: float
    """A logit nearer to 0 than this is replaced by its mean over `views` turned copies."""
    temperature: Annotated[float, Meta(gt=0)]
    """The score is sigmoid(logit / temperature)."""
    suspect: float
    """The score from which a part is suspect."""
    unusable: float
    """The log-odds of any flaw from which a photo cannot be assessed."""


class Release(Document, frozen=True, tag="release/1"):
    federation: Name
    rounds: int
    created: float
    model: Digest
    weights: Digest
    image_size: int
    classes: tuple[str, ...]
    preprocessing: Literal["chip-crop/1"]
    """How a photo becomes the model's input. This one is the image reader's."""
    scoring: Scoring
    validation: Metrics
    rates: Rates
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
    if not folder.exists():
        raise InputError(f"The release's folder {folder} does not exist.")
    if not (folder / RECORD_FILE).is_file():
        raise InputError(
            f"{folder} is not a signed release: that is a folder with {RECORD_FILE} and "
            f"{MODEL_FILE}."
        )
    record = read_json(folder / RECORD_FILE, Signed)
    try:
        release = verify_release(record, trust)
    except PeerError as error:
        raise InputError(f"{folder / RECORD_FILE} is {error}.") from error
    if not (file := folder / MODEL_FILE).is_file() or file.stat().st_size > MAX_MODEL_BYTES:
        raise InputError(f"{file} is missing, or far too large. Copy the release again.")
    model = file.read_bytes()
    if digest_of(model) != release.model:
        raise InputError(f"{file} is not the model that the coordinator signed.")
    return record, release, model
