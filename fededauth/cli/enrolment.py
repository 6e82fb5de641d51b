"""`keys` and `federation`: make identities, found a federation and admit sites."""

from pathlib import Path
from typing import Annotated

import typer

from fededauth.cli.options import Classes, ImageSize, subject_from

keys = typer.Typer(help="Make a party's keys.", no_args_is_help=True)
federation = typer.Typer(help="Found a federation and admit sites.", no_args_is_help=True)

Operator = Annotated[Path, typer.Option(help="The operator's state folder.")]


@keys.command("create")
def create_keys(
    name: Annotated[str, typer.Argument(help="operator, authenticator, coordinator, or a site's.")],
    state: Annotated[Path, typer.Option(help="The party's state folder.")],
) -> None:
    """Make keys in a state folder. Only its identity.json is for others to see."""
    from fededauth_protocol.identity import IDENTITY_FILE, Keys

    identity = Keys.create(state, name).identity
    print(f"{identity.name} {identity.fingerprint}")
    print(f"The public identity is {state / IDENTITY_FILE}.")


@federation.command("create")
def create_federation(
    name: Annotated[str, typer.Argument(help="Lower-case letters, digits and hyphens.")],
    operator: Operator,
    authenticator: Annotated[Path, typer.Option(help="The authenticator's identity.json.")],
    coordinator: Annotated[Path, typer.Option(help="The coordinator's identity.json.")],
    image_size: ImageSize = None,
    classes: Classes = None,
) -> None:
    """Write trust.json and an empty roster.json into the operator's folder."""
    from fededauth_protocol.federation import TRUST_FILE, found
    from fededauth_protocol.files import read_json
    from fededauth_protocol.identity import Identity, Keys

    parties = read_json(authenticator, Identity), read_json(coordinator, Identity)
    trust = found(operator, name, Keys.load(operator), *parties, subject_from(image_size, classes))
    for party in (trust.operator, *parties):
        print(f"{party.name} {party.fingerprint}")
    print(f"Give {operator / TRUST_FILE} to every party.")


@federation.command()
def admit(
    identities: Annotated[list[Path], typer.Argument(help="Each site's identity.json.")],
    operator: Operator,
) -> None:
    """Add sites to the roster."""
    from fededauth_protocol import federation
    from fededauth_protocol.files import read_json
    from fededauth_protocol.identity import Identity, Keys

    sites = [read_json(path, Identity) for path in identities]
    federation.admit(operator, Keys.load(operator), sites)
    for site in sites:
        print(f"{site.name} {site.fingerprint}")
    print(f"Give {operator / federation.ROSTER_FILE} to the authenticator and the coordinator.")
