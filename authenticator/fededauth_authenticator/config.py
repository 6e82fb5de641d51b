"""The authenticator's config file."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from fededauth_broker.address import BrokerAddress
from fededauth_broker.monitoring import MonitoringSettings
from fededauth_protocol.files import Settings

Weight = Annotated[float, Meta(ge=0, le=1e6)]
Positive = Annotated[float, Meta(gt=0, le=1e3)]

REJECT_FACTOR = 1e-3
"""A site is rejected at this share of the false-flag rate. Between the two it goes to review."""


class EncoderSettings(Settings, frozen=True):
    name: str = "vit_small_patch16_224.dino"
    blocks: Annotated[int, Meta(ge=0)] = 5
    input_size: Annotated[int, Meta(ge=32, le=1024)] = 64
    weights: Path | None = None
    onnx: Path | None = None
    mean: tuple[Weight, Weight, Weight] = (0.485, 0.456, 0.406)
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)


class Suspicion(Settings, frozen=True):
    """S = outlier_weight F^exponent + shift_weight M + cluster_weight C."""

    outlier_weight: Weight = 2.0
    shift_weight: Weight = 1.0
    cluster_weight: Weight = 0.25
    exponent: Annotated[float, Meta(gt=0, le=10)] = 2.0
    percentile: Annotated[float, Meta(ge=50, lt=100)] = 99.0

    def __post_init__(self) -> None:
        if not (self.outlier_weight or self.shift_weight or self.cluster_weight):
            raise ValueError("At least one weight must be above 0")


class Policy(Settings, frozen=True):
    false_flag_rate: Annotated[float, Meta(ge=0.0005, le=0.2)] = 0.01
    method: Literal["detectors", "published"] = "detectors"
    min_images: Annotated[int, Meta(ge=10)] = 20
    suspicion: Suspicion = Suspicion()


class ScreenConfig(Settings, frozen=True):
    """The tables that `fededauth screen` shares with the daemon."""

    encoder: EncoderSettings = EncoderSettings()
    policy: Policy = Policy()


class AuthenticatorConfig(ScreenConfig, frozen=True, kw_only=True):
    state: Path
    golden: Path
    broker: BrokerAddress
    tag_days: Annotated[float, Meta(gt=0, le=3650)] = 30.0
    list_days: Annotated[float, Meta(gt=0, le=3650)] = 7.0
    monitoring: MonitoringSettings = MonitoringSettings()
    attempts_per_week: Annotated[int, Meta(ge=1)] = 5
