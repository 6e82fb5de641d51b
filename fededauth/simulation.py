"""What the commands and the function `simulate` share: from options to a finished run."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fededauth.settings import settings_from
from fededauth_protocol.errors import InputError, require_extra

if TYPE_CHECKING:
    from fededauth_simulation.summary import Summary

Table = dict[str, Any]


def run_scenario(
    scenario: Table,
    population: Table,
    attack: Table,
    roles: dict[str, Table],
    config: Path | None,
    out: Path,
    *,
    broker: str | None = None,
    tls: bool = False,
    ray: str | None = None,
    progress: bool = True,
) -> Summary:
    """The tables hold only the options that were given."""
    require_extra("all", "A simulation")
    if ray is not None:
        require_extra("ray", "A simulation on a Ray cluster")
        from fededauth_simulation.cluster import require_reachable

        require_reachable(ray)
    if broker and tls:
        raise InputError(
            "--tls is for the broker that the simulation spawns: drop it, or --broker."
        )
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    from fededauth_broker.address import BrokerAddress
    from fededauth_simulation.scenario import Population, RoleSettings, Scenario

    shaped = attack or population.keys() - {"poisoned"} or population.get("poisoned")
    if scenario.get("sites") and shaped:
        raise InputError("--sites uses the folders as they are: drop the options that shape sites.")
    if "triggers" in attack:
        attack = {"name": "overlay"} | attack
    if attack:
        tenth = max(1, population.get("agents", Population().agents) // 10)
        population = {"poisoned": tenth} | population
    tables = {
        "population": population | {"attack": attack},
        "roles": settings_from(RoleSettings, roles, config),
    }
    settings = settings_from(Scenario, scenario | tables)
    address = BrokerAddress(url=broker) if broker else None
    from fededauth_simulation.placement import Network
    from fededauth_simulation.runner import simulate

    with Progress(
        *("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
        console=Console(stderr=True),
        refresh_per_second=2,
        disable=not progress,
    ) as bars:
        return simulate(settings, out, bars, Network(address, tls, ray))
