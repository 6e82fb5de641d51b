"""What a run came to: the content of `summary.json`."""

import msgspec

from fededauth_authenticator.findings import Figures
from fededauth_protocol.names import Digest
from fededauth_protocol.release import Metrics
from fededauth_protocol.tags import Verdict


class SiteSummary(msgspec.Struct, frozen=True):
    site: str
    id: str
    poisoned: bool
    images: int
    verdict: Verdict
    score: float
    reasons: tuple[str, ...]
    published: Figures | None
    rounds_contributed: int
    updates_left_out: int = 0
    suspended: bool = False
    retracted: bool = False
    """Whether its updates were taken back before the release."""

    @property
    def kept_out(self) -> bool:
        return self.suspended or self.verdict != "verified"


class Backdoor(msgspec.Struct, frozen=True):
    """The shares of test counterfeits that the release passes, with and without a trigger."""

    triggered: float
    untriggered: float


class Alone(msgspec.Struct, frozen=True):
    """How a detector from one typical site's images does on the test images."""

    site: str
    images: int
    test: Metrics


class Cost(msgspec.Struct):
    """Added up over every start of the run. Bytes are those that the agents sent and received."""

    wall_s: float = 0.0
    cpu_s: float = 0.0
    participations: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    coordinator_cpu_s: float = 0.0


class Summary(msgspec.Struct, frozen=True):
    sites: list[SiteSummary]
    test: Metrics | None
    cost: Cost
    model_digest: Digest | None
    rounds: int
    learning_curve: dict[int, Metrics]
    broker: str
    generated: bool
    notes: list[str]
    backdoors: list[Backdoor] = []
    alone: Alone | None = None
