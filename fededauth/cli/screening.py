"""`screen`: the authenticator's verdicts, offline."""

from pathlib import Path
from typing import Annotated

import typer

from fededauth.cli.output import Json, print_json, print_sites
from fededauth_protocol.errors import require_extra


def screen(
    sites: Annotated[list[Path], typer.Argument(help="Each site's image folder.")],
    golden: Annotated[Path, typer.Option(help="The golden set's image folder.")],
    config: Annotated[
        Path | None, typer.Option(help="A TOML file with [encoder] and [policy] tables.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Judge image folders against a golden set, as the authenticator would."""
    require_extra("authenticator", "Screening")
    from fededauth_authenticator.config import ScreenConfig
    from fededauth_authenticator.offline import screen_folders
    from fededauth_protocol.files import read_config

    settings = read_config(config, ScreenConfig) if config else ScreenConfig()
    findings = screen_folders(golden, sites, settings)
    if as_json:
        print_json({"sites": findings})
    else:
        print_sites(findings)
