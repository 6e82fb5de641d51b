"""The run folder: keys, configs and state for every party, just as they would be deployed."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from fededauth_agent.config import AgentConfig
from fededauth_authenticator.config import AuthenticatorConfig
from fededauth_broker.address import BrokerAddress
from fededauth_coordinator.config import CoordinatorConfig, RoundSettings
from fededauth_protocol import federation
from fededauth_protocol.federation import ROSTER_FILE, TRUST_FILE, Trust
from fededauth_protocol.files import Settings, read_json, write_atomically
from fededauth_protocol.identity import Keys
from fededauth_protocol.names import ROLES
from fededauth_simulation.liars import Plan, write_lie
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.sites import Site, write_folder


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def trust(self) -> Path:
        return self.path / TRUST_FILE

    @property
    def authenticator(self) -> Path:
        return self.path / "authenticator"

    @property
    def coordinator(self) -> Path:
        return self.path / "coordinator"

    def site(self, site: Site) -> Path:
        return self.path / "sites" / site.id

    def images(self, site: Site) -> Path:
        return site.folder or self.site(site) / "images"

    def enrol(self, sites: list[Site], scenario: Scenario) -> Trust:
        operator, authenticator, coordinator = (Keys.create(self.path / r, r) for r in ROLES)
        # A name of its own, so that runs can share a broker.
        name = f"simulation-{secrets.token_hex(4)}"
        name = read_json(self.trust, Trust).federation if self.trust.exists() else name
        trust = federation.found(
            self.path,
            name,
            operator,
            authenticator.identity,
            coordinator.identity,
            scenario.subject,
        )
        for site in sites:
            if site.folder is None:
                images = site.images
                write_folder(self.images(site), images.pixels, images.labels, trust.classes)
            if site.hidden:
                attack = scenario.population.attack
                write_lie(self.site(site), Plan(attack.name, attack.strength), site.hidden)
        identities = [Keys.create(self.site(site), site.id).identity for site in sites]
        federation.admit(self.path, operator, identities)
        return trust

    def agent_config(self, site: Site, broker: BrokerAddress, threads: int) -> Path:
        config = AgentConfig(
            state=self.site(site),
            trust=self.trust,
            images=self.images(site),
            broker=broker,
            cache=self.path / "cache",
            threads=threads,
        )
        return write_config(self.site(site) / "agent.toml", config)

    def authenticator_config(self, scenario: Scenario, broker: BrokerAddress) -> Path:
        config = AuthenticatorConfig(
            state=self.authenticator,
            trust=self.trust,
            roster=self.path / ROSTER_FILE,
            golden=scenario.data / "golden",
            broker=broker,
            encoder=scenario.roles.encoder,
            policy=scenario.roles.policy,
        )
        return write_config(self.authenticator / "authenticator.toml", config)

    def coordinator_config(
        self, scenario: Scenario, broker: BrokerAddress, rounds: RoundSettings, threads: int
    ) -> Path:
        config = CoordinatorConfig(
            state=self.coordinator,
            trust=self.trust,
            roster=self.path / ROSTER_FILE,
            validation=scenario.data / "validation",
            broker=broker,
            threads=threads,
            rounds=rounds,
            training=scenario.roles.training,
            defences=scenario.roles.defences,
            release=scenario.roles.release,
        )
        return write_config(self.coordinator / "coordinator.toml", config)


def write_config(path: Path, config: Settings) -> Path:
    """Private, because a broker's URL may hold a password."""

    def without_nones(table: dict[str, Any]) -> dict[str, Any]:
        return {
            key: without_nones(value) if isinstance(value, dict) else value
            for key, value in table.items()
            if value is not None
        }

    table = msgspec.to_builtins(config, enc_hook=lambda path: str(path.absolute()))
    write_atomically(path, tomli_w.dumps(without_nones(table)).encode(), private=True)
    return path
