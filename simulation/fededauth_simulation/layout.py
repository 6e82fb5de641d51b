"""The run folder: keys, configs and state for every party, just as they would be deployed."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fededauth_agent.config import AgentConfig
from fededauth_authenticator.config import AuthenticatorConfig
from fededauth_broker.address import BrokerAddress
from fededauth_coordinator.config import CoordinatorConfig, DashboardSettings, RoundSettings
from fededauth_protocol.certificates import CA_FILE, TLS_FILE
from fededauth_protocol.enrolment import install, make_request
from fededauth_protocol.files import read_json, write_config, write_json
from fededauth_protocol.identity import Keys
from fededauth_protocol.names import AUTHENTICATORS, BROKER, COORDINATOR, OPERATOR
from fededauth_protocol.party import Party
from fededauth_protocol.register import CERTIFICATE_DAYS, found, open_register
from fededauth_protocol.trust import TRUST_FILE, Trust
from fededauth_simulation.liars import Plan, write_lie
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.sites import Site, write_folder

CACHE = "cache"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def coordinator(self) -> Path:
        return self.path / COORDINATOR

    @property
    def broker(self) -> Path:
        return self.path / BROKER

    def authenticators(self, scenario: Scenario) -> list[Path]:
        return [self.path / name for name in AUTHENTICATORS[: scenario.authenticators]]

    def site(self, site: Site) -> Path:
        return self.path / "sites" / site.id

    def images(self, site: Site) -> Path:
        return site.folder or self.site(site) / "images"

    def enrol(
        self, sites: list[Site], scenario: Scenario, tls: BrokerAddress | None = None
    ) -> Trust:
        """With certificates only if `tls` says where our own broker will listen."""
        operator, roles = self.path / OPERATOR, [*self.authenticators(scenario), self.coordinator]
        *screening, coordinator = (Keys.create(folder, folder.name).identity for folder in roles)
        # A name of its own, so that runs can share a broker.
        name, founded = f"simulation-{secrets.token_hex(4)}", operator / TRUST_FILE
        name = read_json(founded, Trust).federation if founded.exists() else name
        trust = found(operator, name, screening, coordinator, scenario.subject)
        folders = {folder.name: folder for folder in (*roles, *map(self.site, sites))}
        with open_register(operator) as register:
            if tls:
                folders[BROKER] = self.broker
                for name, folder in folders.items():
                    register.approve(make_request(folder, name), CERTIFICATE_DAYS, tls.host)
            else:
                for site in sites:
                    register.admit(Keys.create(self.site(site), site.id).identity)
        for folder in (self.path, *folders.values()):
            write_json(folder / TRUST_FILE, trust)
        if tls:
            for identity, grant in register.grants(tls.url, (operator / CA_FILE).read_text()):
                install(folders[identity.name], grant.verify())
        for folder in roles:
            Party(folder).take(register.party.bulletin())
        for site in sites:
            if site.folder is None:
                images = site.images
                write_folder(self.images(site), images.pixels, images.labels, trust.classes)
            if site.hidden:
                attack = scenario.population.attack
                write_lie(self.site(site), Plan(attack.name, attack.strength), site.hidden)
        return trust

    def pass_on_tag_list(self, authenticator: Path) -> None:
        """As a file, because the authenticators are stopped before the coordinator starts."""
        Party(self.coordinator).take(Party(authenticator).bulletin(authenticator.name))

    def agent_config(self, site: Site, broker: BrokerAddress, threads: int) -> Path:
        return write_agent_config(
            self.site(site), self.images(site), self.path / CACHE, broker, threads
        )

    def authenticator_config(self, state: Path, scenario: Scenario, broker: BrokerAddress) -> Path:
        config = AuthenticatorConfig(
            state=state,
            golden=scenario.data / "golden",
            broker=_as_seen_from(state, broker),
            encoder=scenario.roles.encoder,
            policy=scenario.roles.policy,
        )
        return write_config(state / "authenticator.toml", config)

    def coordinator_config(
        self, scenario: Scenario, broker: BrokerAddress, rounds: RoundSettings, threads: int
    ) -> Path:
        config = CoordinatorConfig(
            state=self.coordinator,
            validation=scenario.data / "validation",
            broker=_as_seen_from(self.coordinator, broker),
            threads=threads,
            rounds=rounds,
            training=scenario.roles.training,
            defences=scenario.roles.defences,
            release=scenario.roles.release,
            dashboard=DashboardSettings(enabled=False),
        )
        return write_config(self.coordinator / "coordinator.toml", config)


def write_agent_config(
    state: Path, images: Path, cache: Path, broker: BrokerAddress, threads: int
) -> Path:
    config = AgentConfig(
        state=state,
        images=images,
        broker=_as_seen_from(state, broker),
        rescan_hours=1e6,
        cache=cache,
        threads=threads,
    )
    return write_config(state / "agent.toml", config)


def _as_seen_from(state: Path, broker: BrokerAddress) -> BrokerAddress:
    """Only our own broker's address names an authority, and that broker wants a certificate."""
    if broker.ca_file is None:
        return broker
    return replace(broker, ca_file=state / CA_FILE, certificate=state / TLS_FILE)
