"""Commands about training: the sites' conduct and influence, and what a site gains."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fededauth.cli.options import Config, Json
from fededauth.cli.output import print_influence, print_json
from fededauth_protocol.errors import InputError, require_extra

if TYPE_CHECKING:
    from fededauth_coordinator.ledger import Ledger
    from fededauth_protocol.party import Party


def conduct(config: Config = Path("coordinator.toml"), as_json: Json = False) -> None:
    """Show which sites' updates were left out and why, and who is suspended."""
    from fededauth_coordinator.history import read_conduct, retractions, suspended_sites

    state = _coordinator(config).folder
    records, suspended, retracted = read_conduct(state), suspended_sites(state), retractions(state)
    if as_json:
        sites = [
            {
                "site": site,
                "suspended": site in suspended,
                "retracted": retracted.get(site, []),
                "record": record,
            }
            for site, record in records.items()
        ]
        print_json({"sites": sites})
        return
    noted = {
        site: record
        for site, record in records.items()
        if site in retracted or any(entry.reason for entry in record)
    }
    for site, record in noted.items():
        print(f"{site}:", "suspended" if site in suspended else "in good standing")
        for entry in record:
            if entry.reason:
                print(f"  round {entry.round}: {entry.reason}")
        for number in retracted.get(site, []):
            print(f"  round {number}: its updates looked like a backdoor, and were taken back")
    print(f"Sites with a clean record: {len(records) - len(noted)}")


def reinstate(
    site: Annotated[str, typer.Argument(help="A suspended site.")],
    by: Annotated[str, typer.Option(help="Your name.")],
    reason: Annotated[str, typer.Option(help="What was found, or put right.")],
    config: Config = Path("coordinator.toml"),
) -> None:
    """Let a suspended site train again. The evidence stays on its record."""
    with _ledger(config) as ledger:
        ledger.reinstate(site, by, reason)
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


def train(config: Config = Path("coordinator.toml")) -> None:
    """Have the coordinator train towards another release, with no wait for new photos."""
    with _ledger(config) as ledger:
        ledger.wish_for_training()
    print("The coordinator starts once enough sites are present, unless it is training already.")


def influence(
    site: Annotated[str, typer.Argument(help="A site's name.")],
    config: Config = Path("coordinator.toml"),
    as_json: Json = False,
) -> None:
    """List the releases that a site's updates went into."""
    from fededauth_coordinator import history
    from fededauth_protocol.lists import Roster

    party = _coordinator(config)
    if (roster := party.held(Roster)) and site not in roster.sites:
        raise InputError(f"No site is named {site!r}.")
    print_influence(site, history.influence(party.folder, site), as_json)


def _coordinator(config: Path) -> Party:
    from fededauth_coordinator.config import CoordinatorConfig
    from fededauth_protocol.files import read_config
    from fededauth_protocol.names import COORDINATOR
    from fededauth_protocol.party import Party

    return Party(read_config(config, CoordinatorConfig).state, COORDINATOR)


def _ledger(config: Path) -> closing[Ledger]:
    from fededauth_coordinator.ledger import Ledger

    return closing(Ledger(_coordinator(config), owner=False))
