"""The agent's config file."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from fededauth_broker.address import BrokerAddress
from fededauth_protocol.files import Settings
from fededauth_protocol.names import Digest


class AgentConfig(Settings, frozen=True):
    state: Path
    trust: Path
    images: Path
    broker: BrokerAddress
    cache: Path | None = None
    approved_encoder: Digest | None = None
    threads: Annotated[int, Meta(ge=0, le=1024)] = 0

    @property
    def cache_folder(self) -> Path:
        return self.cache or self.state / "cache"
