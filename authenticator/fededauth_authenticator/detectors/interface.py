"""What a detector is."""

from dataclasses import dataclass
from typing import Protocol

from fededauth_authenticator.rehearsal import Rehearsal
from fededauth_authenticator.space import View
from fededauth_protocol.tensors import Array, Tensors


@dataclass(frozen=True)
class Evidence:
    p_value: float
    """How often an honest site of this size and class mix would look at least this suspect."""
    by_image: Array
    """Higher for the images that drove it."""


class Detector(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def reason(self) -> str:
        """What it means when this fires, as a sentence for the auditor."""

    @property
    def share(self) -> float:
        """Its part of the false-flag rate, relative to the other detectors'."""

    def prepare(self, rehearsal: Rehearsal) -> Tensors:
        """Learn from the golden set. An empty result means that it cannot check anything."""

    def examine(self, prepared: Tensors, site: View) -> Evidence | None:
        """None if the site has too few images that it can check."""
