"""The agent's config file."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from fededauth_broker.address import BrokerAddress
from fededauth_broker.monitoring import MonitoringSettings
from fededauth_protocol.files import Settings
from fededauth_protocol.names import Digest


class AgentConfig(Settings, frozen=True):
    state: Path
    images: Path
    broker: BrokerAddress
    cache: Path | None = None
    approved_encoder: Digest | None = None
    threads: Annotated[int, Meta(ge=0, le=1024)] = 0
    cpu_share: Annotated[float, Meta(ge=0.05, le=1)] = 1.0
    rescan_hours: Annotated[float, Meta(gt=0)] = 48.0
    """Under the authenticator's five attempts a week, with one to spare."""
    monitoring: MonitoringSettings = MonitoringSettings()

    @property
    def cache_folder(self) -> Path:
        return self.cache or self.state / "cache"
