"""Find a party by its config file, for the commands that work for every role."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from fededauth_agent.config import AgentConfig
from fededauth_authenticator.config import AuthenticatorConfig
from fededauth_broker.address import BrokerAddress
from fededauth_broker.server import BrokerConfig
from fededauth_coordinator.config import CoordinatorConfig
from fededauth_protocol.errors import InputError
from fededauth_protocol.files import Settings, read_config
from fededauth_protocol.identity import Keys
from fededauth_protocol.names import role_of
from fededauth_protocol.register import CERTIFICATE_DAYS, ROSTER_DAYS

Days = Annotated[float, Meta(gt=0, le=3650)]


class OperatorConfig(Settings, frozen=True):
    state: Path
    broker: BrokerAddress
    roster_days: Days = ROSTER_DAYS
    certificate_days: Days = CERTIFICATE_DAYS


RoleConfig = AgentConfig | AuthenticatorConfig | CoordinatorConfig | BrokerConfig | OperatorConfig

CONFIGS: dict[str, Any] = {
    "operator": OperatorConfig,
    "broker": BrokerConfig,
    "authenticator": AuthenticatorConfig,
    "coordinator": CoordinatorConfig,
    "agent": AgentConfig,
}
IMAGE_KEYS = {"agent": "images", "authenticator": "golden", "coordinator": "validation"}


class _AnyConfig(msgspec.Struct):
    state: Path


@dataclass(frozen=True)
class Located:
    name: str
    file: Path
    config: RoleConfig

    @property
    def role(self) -> str:
        return role_of(self.name)


def locate(file: Path) -> Located:
    name = Keys.load(read_config(file, _AnyConfig).state).name
    return Located(name, file, read_config(file, CONFIGS[role_of(name)]))


def locate_own(file: Path, state: Path) -> Located:
    """For a config that a command would write for the party in `state`, were it not there."""
    if (located := locate(file)).config.state.resolve() != state.resolve():
        raise InputError(f"{file} is another party's. Give --config this one's, or a new name.")
    return located


def config_files(given: list[Path] | None) -> list[Path]:
    """Without any, the configs of the usual names in the working folder."""
    usual = [Path(f"{role}.toml") for role in CONFIGS]
    if files := given or [file for file in usual if file.exists()]:
        return files
    raise InputError(f"There is no {', '.join(map(str, usual))} here. Name one with --config.")
