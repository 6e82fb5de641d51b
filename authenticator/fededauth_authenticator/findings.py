"""What the authenticator concludes about a site. The site itself learns only the verdict."""

from dataclasses import dataclass, fields
from typing import Self

import msgspec
import numpy as np

from fededauth_models.listing import Skipped
from fededauth_protocol.tags import Verdict
from fededauth_protocol.tensors import Array, pack, unpack


class Figures(msgspec.Struct, frozen=True):
    """The paper's F, M, C and S."""

    outlier_fraction: float
    mean_shift: float
    micro_cluster: float
    suspicion: float


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    verdict: Verdict
    score: float
    """Above 1 the site is flagged."""
    reasons: tuple[str, ...]
    class_counts: tuple[int, int]
    """Of distinct images."""
    published: Figures | None
    p_values: dict[str, float]
    drivers: dict[str, tuple[int, ...]]
    """For each check that fired, the ids of the images behind it: their rows in the submission."""
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Exhibits:
    """All that is kept of a site's embeddings: enough to spot copies, and to draw the map."""

    fingerprints: Array
    golden_points: Array
    site_points: Array
    driver_points: Array

    def to_bytes(self) -> bytes:
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        return pack(
            {name: array.clip(-6e4, 6e4).astype(np.float16) for name, array in arrays.items()}
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(**unpack(data))


class SiteFinding(Finding, frozen=True, kw_only=True):
    site: str
    images: int
    skipped: tuple[Skipped, ...] = ()
    files: dict[int, str] = msgspec.field(default_factory=dict)
    """The file behind each id in `drivers`, where the folder itself was screened."""


@dataclass(frozen=True)
class Dossier:
    """A site's part of the auditor's report."""

    finding: SiteFinding
    exhibits: Exhibits
    decision: int | None = None
    dataset: str | None = None
    approved: bool = False
