"""`screen`, and the commands for an auditor's review."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fededauth.cli.options import Classes, Config, FalseFlagRate, ImageSize, Json, Method
from fededauth.cli.output import print_json, print_sites
from fededauth.settings import given, settings_from, subject_from
from fededauth_protocol.errors import FedEDAuthError, require_extra

if TYPE_CHECKING:
    from fededauth_authenticator.findings import Dossier

Report = Annotated[Path | None, typer.Option(help="Write the auditor's HTML report here.")]


def screen(
    sites: Annotated[list[Path], typer.Argument(help="Each site's image folder.")],
    golden: Annotated[Path, typer.Option(help="The golden set's image folder.")],
    image_size: ImageSize = None,
    classes: Classes = None,
    method: Method = None,
    false_flag_rate: FalseFlagRate = None,
    config: Annotated[
        Path | None, typer.Option(help="A TOML file with [encoder] and [policy] tables.")
    ] = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Judge image folders against a golden set, as the authenticator would."""
    require_extra("authenticator", "Screening")
    from fededauth_authenticator.config import ScreenConfig
    from fededauth_authenticator.offline import screen_offline

    policy = given(method=method, false_flag_rate=false_flag_rate)
    settings = settings_from(ScreenConfig, {"policy": policy}, config)
    subject = subject_from(image_size, classes)
    _show(*screen_offline(golden, sites, settings, subject), report, as_json)


def review(
    config: Config = Path("authenticator.toml"), report: Report = None, as_json: Json = False
) -> None:
    """Show each site's latest verdict, with the reasons."""
    require_extra("authenticator", "A review")
    from fededauth_authenticator.config import AuthenticatorConfig
    from fededauth_authenticator.ledger import read_suspect_golden
    from fededauth_authenticator.review import read_dossiers
    from fededauth_protocol.files import read_config
    from fededauth_protocol.party import Party

    state = Party(read_config(config, AuthenticatorConfig).state, "authenticator").folder
    _show(read_dossiers(state), read_suspect_golden(state), report, as_json)


def approve(
    site: Annotated[str, typer.Argument(help="A site in review.")],
    decision: Annotated[int, typer.Option(help="The number of the decision that you looked at.")],
    auditor: Annotated[str, typer.Option(help="Your name.")],
    reason: Annotated[str, typer.Option(help="Why the site is acceptable.")],
    config: Config = Path("authenticator.toml"),
) -> None:
    """Sign and log an approval, so that the site gets a tag for the images that it showed."""
    require_extra("authenticator", "An approval")
    from fededauth_authenticator import review
    from fededauth_authenticator.config import AuthenticatorConfig
    from fededauth_protocol.files import read_config

    review.approve(read_config(config, AuthenticatorConfig), site, decision, auditor, reason)
    print(f"Approved. {site} gets its tag when it next asks, within about a minute.")


def revoke(
    site: Annotated[str, typer.Argument(help="A site's name.")],
    auditor: Annotated[str, typer.Option(help="Your name.")],
    reason: Annotated[str, typer.Option(help="It goes into the audit log.")],
    config: Config = Path("authenticator.toml"),
) -> None:
    """Revoke a site's tags. It gets no other until an auditor approves it."""
    require_extra("authenticator", "A revocation")
    from fededauth_authenticator import review
    from fededauth_authenticator.config import AuthenticatorConfig
    from fededauth_protocol.files import read_config
    from fededauth_protocol.state import is_in_use

    settings = read_config(config, AuthenticatorConfig)
    review.revoke(settings, site, auditor, reason)
    if not is_in_use(settings.state):
        raise FedEDAuthError("It is recorded, but takes effect only once the authenticator runs.")
    print("Revoked. `fededauth status` warns until the coordinator has confirmed the list.")


def preview(
    out: Annotated[Path | None, typer.Option(help="Save the embeddings, as safetensors.")] = None,
    config: Config = Path("agent.toml"),
    as_json: Json = False,
) -> None:
    """Show what would leave the lab, and send none of it."""
    from fededauth_agent import preview
    from fededauth_agent.config import AgentConfig
    from fededauth_protocol.files import read_config

    found = preview.preview(read_config(config, AgentConfig), out)
    if as_json:
        print_json(found)
        return
    counts = " and ".join(f"{count} {name}" for name, count in found.class_counts.items())
    print(
        f"{found.site} has {counts} photos; {len(found.skipped)} other files are skipped.\n"
        f"To the authenticator, sealed: for each photo its class and {found.width} numbers "
        f"({found.size / 1e6:.1f} MB), and a digest of the set.\n"
        f"  The numbers show a chip's outline. Their encoder is {found.encoder}\n"
        "To the coordinator, sealed: the tag, with the two counts and that digest; and in each "
        "turn, the change that training makes to the model (3 MB).\n"
        f"To the broker at {found.broker}: the site's name, and the times and sizes of messages.\n"
        "Never: a photo, a file's name or metadata, or a private key."
    )


def images(
    ids: Annotated[list[int], typer.Argument(help="Image ids from the auditor's report.")],
    dataset: Annotated[str, typer.Option(help="The start of the snapshot's digest.")] = "",
    config: Config = Path("agent.toml"),
) -> None:
    """Name the files that an auditor asks about."""
    from fededauth_agent.config import AgentConfig
    from fededauth_agent.ledger import files_of
    from fededauth_protocol.files import read_config

    files = files_of(read_config(config, AgentConfig).state, dataset, ids)
    for image_id, file in zip(ids, files, strict=True):
        print(image_id, file)


def _show(
    dossiers: list[Dossier], suspect_golden: dict[str, str], report: Path | None, as_json: bool
) -> None:
    from msgspec.structs import asdict

    if as_json:
        sites = [
            asdict(one.finding) | given(decision=one.decision, dataset=one.dataset)
            for one in dossiers
        ]
        print_json({"sites": sites, "suspect_golden": suspect_golden})
    else:
        numbers = [str(one.decision) for one in dossiers if one.decision]
        print_sites([one.finding for one in dossiers], {"Decision": numbers} if numbers else None)
    if report:
        from fededauth_authenticator.report import render_report
        from fededauth_protocol.files import write_atomically

        write_atomically(report, render_report(dossiers, suspect_golden).encode())
