"""The run folder: keys, configs and state for every party, just as they would be deployed."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from fededauth_agent.config import AgentConfig
from fededauth_authenticator.config import AuthenticatorConfig
from fededauth_broker.address import BrokerAddress
from fededauth_coordinator.config import CoordinatorConfig, DashboardSettings, RoundSettings
from fededauth_protocol.files import read_json, write_config, write_json
from fededauth_protocol.identity import Keys
from fededauth_protocol.lists import Roster, TagList
from fededauth_protocol.names import AUTHENTICATOR, COORDINATOR, OPERATOR
from fededauth_protocol.party import Party
from fededauth_protocol.register import found, open_register
from fededauth_protocol.trust import TRUST_FILE, Trust
from fededauth_simulation.liars import Plan, write_lie
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.sites import Site, write_folder


@dataclass(frozen=True)
class RunFolder:
    path: Path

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
        """With no certificates: the broker is on loopback, or is not ours."""
        operator = self.path / OPERATOR
        roles = [Keys.create(self.path / one, one).identity for one in (AUTHENTICATOR, COORDINATOR)]
        # A name of its own, so that runs can share a broker.
        name, founded = f"simulation-{secrets.token_hex(4)}", operator / TRUST_FILE
        name = read_json(founded, Trust).federation if founded.exists() else name
        trust = found(operator, name, roles[0], roles[1], scenario.subject)
        with open_register(operator) as register:
            for site in sites:
                register.admit(Keys.create(self.site(site), site.id).identity)
        for site in sites:
            if site.folder is None:
                images = site.images
                write_folder(self.images(site), images.pixels, images.labels, trust.classes)
            if site.hidden:
                attack = scenario.population.attack
                write_lie(self.site(site), Plan(attack.name, attack.strength), site.hidden)
        for folder in (self.path, self.authenticator, self.coordinator, *map(self.site, sites)):
            write_json(folder / TRUST_FILE, trust)
        for folder in (self.authenticator, self.coordinator):
            Party(folder).take(register.party.bulletin(Roster))
        return trust

    def pass_on_tag_list(self) -> None:
        """As a file, because the authenticator is stopped before the coordinator starts."""
        Party(self.coordinator).take(Party(self.authenticator).bulletin(TagList))

    def agent_config(self, site: Site, broker: BrokerAddress, threads: int) -> Path:
        config = AgentConfig(
            state=self.site(site),
            images=self.images(site),
            broker=broker,
            rescan_hours=1e6,
            cache=self.path / "cache",
            threads=threads,
        )
        return write_config(self.site(site) / "agent.toml", config)

    def authenticator_config(self, scenario: Scenario, broker: BrokerAddress) -> Path:
        config = AuthenticatorConfig(
            state=self.authenticator,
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
            validation=scenario.data / "validation",
            broker=broker,
            threads=threads,
            rounds=rounds,
            training=scenario.roles.training,
            defences=scenario.roles.defences,
            release=scenario.roles.release,
            dashboard=DashboardSettings(enabled=False),
        )
        return write_config(self.coordinator / "coordinator.toml", config)
