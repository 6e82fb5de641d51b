"""The coordinator's config file."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from fededauth_broker.address import BrokerAddress
from fededauth_broker.monitoring import MonitoringSettings
from fededauth_models.recipes import TrainingSettings
from fededauth_protocol.files import Settings
from fededauth_protocol.release import Views

Rule = Literal["fedavg", "trimmed-mean", "median", "krum"]
Positive = Annotated[int, Meta(ge=1, le=1_000_000)]

MIN_VALIDATION_PER_CLASS = 10
"""With fewer, the defences would judge sites by the quirks of one or two images."""
MAX_COHORT = 10_000
"""A round is one line of the audit log, and must fit the limit for that."""
_SMALLEST_ROBUST_COHORT = 7


class RoundSettings(Settings, frozen=True):
    count: Positive = 64
    rule: Rule = "fedavg"
    tolerate: Positive = 2
    cohort: Positive | None = None
    quorum: Positive | None = None
    deadline_seconds: Annotated[float, Meta(gt=0, le=7 * 86400)] = 300.0
    wait_for_sites: Positive | None = None
    seed: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        if min(self.cohort_size, self.quorum_size) < self.smallest_cohort:
            raise ValueError(
                f"To tolerate {self.tolerate} hostile sites, {self.rule} needs a cohort and a "
                f"quorum of at least {self.smallest_cohort}"
            )
        if self.cohort_size > MAX_COHORT:
            raise ValueError(f"The limit for a cohort is {MAX_COHORT:,} sites")
        if self.quorum_size > self.cohort_size:
            raise ValueError(f"The quorum cannot exceed the cohort of {self.cohort_size}")

    @property
    def smallest_cohort(self) -> int:
        """For f hostile updates, Krum needs 2f + 3 in all, and the other robust rules 2f + 1."""
        if self.rule == "fedavg":
            return 1
        return max(_SMALLEST_ROBUST_COHORT, 2 * self.tolerate + (3 if self.rule == "krum" else 1))

    @property
    def cohort_size(self) -> int:
        return self.cohort or (3 if self.rule == "fedavg" else self.smallest_cohort + 3)

    @property
    def quorum_size(self) -> int:
        return self.quorum or max(self.cohort_size // 2 + 1, self.smallest_cohort)


class DefenceSettings(Settings, frozen=True):
    enabled: bool = True
    unlearning_cycles: Annotated[int, Meta(ge=0, le=100)] = 4


class ReleaseSettings(Settings, frozen=True):
    views: Views = 4
    min_accuracy: Annotated[float, Meta(ge=0, le=1)] = 0.6
    rest_hours: Annotated[float, Meta(ge=0, le=87600)] = 24.0


class DashboardSettings(Settings, frozen=True):
    enabled: bool = True
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8470


class CoordinatorConfig(Settings, frozen=True):
    state: Path
    validation: Path
    broker: BrokerAddress
    threads: Annotated[int, Meta(ge=0, le=1024)] = 0
    rounds: RoundSettings = RoundSettings()
    training: TrainingSettings = TrainingSettings()
    defences: DefenceSettings = DefenceSettings()
    release: ReleaseSettings = ReleaseSettings()
    dashboard: DashboardSettings = DashboardSettings()
    monitoring: MonitoringSettings = MonitoringSettings()
