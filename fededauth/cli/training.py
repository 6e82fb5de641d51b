"""Commands about training: the sites' conduct, and what a site gains."""

from pathlib import Path
from typing import Annotated

import typer

from fededauth.cli.options import Config, Json
from fededauth.cli.output import print_json
from fededauth_protocol.errors import InputError, require_extra


def conduct(config: Config = Path("coordinator.toml"), as_json: Json = False) -> None:
    """Show which sites' updates were left out and why, and who is suspended."""
    state = _coordinator_state(config)
    from fededauth_coordinator.ledger import read_conduct, suspended_sites

    records, suspended = read_conduct(state), suspended_sites(state)
    if as_json:
        sites = [
            {"site": site, "suspended": site in suspended, "record": record}
            for site, record in records.items()
        ]
        print_json({"sites": sites})
        return
    noted = {site: record for site, record in records.items() if any(e.reason for e in record)}
    for site, record in noted.items():
        print(f"{site}:", "suspended" if site in suspended else "in good standing")
        for entry in record:
            if entry.reason:
                print(f"  round {entry.round}: {entry.reason}")
    print(f"Sites with a clean record: {len(records) - len(noted)}")


def reinstate(
    site: Annotated[str, typer.Argument(help="A suspended site.")],
    by: Annotated[str, typer.Option(help="Your name.")],
    reason: Annotated[str, typer.Option(help="What was found, or put right.")],
    config: Config = Path("coordinator.toml"),
) -> None:
    """Let a suspended site train again. The evidence stays on its record."""
    state = _coordinator_state(config)
    from fededauth_coordinator import ledger

    ledger.reinstate(state, site, by, reason)
    print(f"Reinstated. {site} can be chosen from the next round on.")


def gain(
    images: Annotated[Path, typer.Argument(help="An image folder that was kept out of training.")],
    config: Config = Path("agent.toml"),
    as_json: Json = False,
) -> None:
    """Score the shared detector beside one trained on this site's images alone."""
    require_extra("train", "The comparison")
    from fededauth_agent.config import AgentConfig
    from fededauth_agent.gain import measure_gain
    from fededauth_protocol.files import read_config

    result = measure_gain(read_config(config, AgentConfig), images)
    if as_json:
        print_json(result)
        return
    print(f"On {result.shared.images} images:")
    for name, metrics in (("Shared", result.shared), ("This site alone", result.alone)):
        print(f"  {name}: accuracy {metrics.accuracy:.1%}, AUC {metrics.auc:.3f}")


def _coordinator_state(config: Path) -> Path:
    from fededauth_coordinator.config import CoordinatorConfig
    from fededauth_protocol.files import read_config

    state = read_config(config, CoordinatorConfig).state
    if not state.is_dir():
        raise InputError(f"The folder {state} does not exist.")
    return state
