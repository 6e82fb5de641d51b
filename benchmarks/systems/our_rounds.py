"""Our side of the rounds: Mosquitto, a coordinator and each agent in a process of its own."""

import sys
import time
from pathlib import Path

from fededauth_agent.ledger import received_releases
from fededauth_broker import mosquitto
from fededauth_broker.address import BrokerAddress
from fededauth_coordinator import history
from fededauth_coordinator.config import DefenceSettings, ReleaseSettings, RoundSettings
from fededauth_models.recipes import TrainingSettings
from fededauth_simulation.layout import RunFolder
from fededauth_simulation.scenario import Population, RoleSettings, Scenario
from fededauth_simulation.sites import make_sites
from fededauth_simulation.unscreened import grant_tags
from meters import Group, Overhead, Turnstile, memory, overhead

HERE = Path(__file__).parent
FEDEDAUTH = (sys.executable, "-m", "fededauth")
FULL = TrainingSettings(freeze=False, precision="float32")


def deploy(group: Group, run: RunFolder, scenario: Scenario, *agent: object) -> Turnstile:
    """The sites have their tags already. Their traffic passes the turnstile."""
    sites, port = make_sites(scenario), mosquitto.free_port()
    run.enrol(sites, scenario)
    grant_tags(run, sites)
    broker, turnstile = mosquitto.start_mosquitto(run.broker, port), Turnstile(port)
    group.adopt("broker", broker)
    direct, counted = (BrokerAddress(url=f"mqtt://127.0.0.1:{n}") for n in (port, turnstile.port))
    config = run.coordinator_config(scenario, direct, scenario.roles.rounds, 1)
    group.start("coordinator", *FEDEDAUTH, "coordinator", "run", "--config", config)
    for site in sites:
        group.start(site.id, *agent, run.agent_config(site, counted, 1))
    return turnstile


def scenario_of(corpus: Path, sites: int, rounds: int, training: TrainingSettings) -> Scenario:
    """The defences are off, since Flower has none."""
    roles = RoleSettings(
        rounds=RoundSettings(count=rounds, cohort=sites),
        training=training,
        defences=DefenceSettings(enabled=False),
        release=ReleaseSettings(min_accuracy=0),
    )
    return Scenario(data=corpus, population=Population(agents=sites), roles=roles)


def measure(
    work: Path, corpus: Path, sites: int, rounds: int, training: TrainingSettings
) -> Overhead:
    run, scenario = RunFolder(work), scenario_of(corpus, sites, 10_000, training)
    with Group(work / "logs") as group:
        turnstile = deploy(group, run, scenario, sys.executable, HERE / "synthetic.py")
        server = [group.processes[name] for name in ("broker", "coordinator")]
        return overhead(
            *(group, server, turnstile),
            lambda: sites * history.rounds_done(run.coordinator),
            (sites, sites * (1 + rounds)),
        )


def idle_agent(work: Path, corpus: Path) -> float:
    """`agent run`, once it has really trained and has got the release."""
    run, scenario = RunFolder(work), scenario_of(corpus, 1, 1, TrainingSettings(max_images=32))
    with Group(work / "logs") as group:
        deploy(group, run, scenario, *FEDEDAUTH, "agent", "run", "--config")
        group.wait(lambda: received_releases(work / "sites/site-01"))
        time.sleep(3)
        return memory(group.processes["site-01"])
