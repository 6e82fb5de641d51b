"""Commands for whoever looks after a party: status, doctor, backup, restore and audit."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fededauth.cli.options import Json
from fededauth.cli.output import print_json
from fededauth_protocol.errors import AuditError, InputError, PeerError

if TYPE_CHECKING:
    from fededauth.parties import Located

audit = typer.Typer(help="Check the signed logs.", no_args_is_help=True)

Configs = Annotated[
    list[Path] | None,
    typer.Option("--config", "-c", help="May be repeated.  [default: each ROLE.toml here]"),
]


def status(config: Configs = None, as_json: Json = False) -> None:
    """Say what each role is doing, and who is missing and why."""
    from msgspec.structs import asdict

    from fededauth.parties import config_files, locate

    found: dict[str, tuple[bool, Any]] = {}
    for located in map(locate, config_files(config)):
        found |= _statuses(located)
    if as_json:
        rows = [{"name": name, "running": up} | asdict(one) for name, (up, one) in found.items()]
        print_json({"parties": rows})
        return
    for name, (_, one) in found.items():
        lines = [f"{name}: {one.activity}", *(f"  warning: {text}" for text in one.warnings)]
        lines += [f"  missing {site}: {why}" for site, why in one.missing.items()]
        for line in lines:
            print(line if line.isprintable() else ascii(line))


def _statuses(located: Located) -> dict[str, tuple[bool, Any]]:
    """A daemon's from its folder. The operator has none, and asks the roles."""
    import time

    from fededauth.parties import OperatorConfig
    from fededauth_broker.monitoring import expiries, read_status
    from fededauth_broker.visit import ask_each
    from fededauth_protocol.lists import Roster
    from fededauth_protocol.messages import Inquiry, Status
    from fededauth_protocol.party import Party
    from fededauth_protocol.state import is_in_use

    config, party = located.config, Party(located.config.state)
    warnings = tuple(text for _, _, text in expiries(party, time.time()) if text)
    if not isinstance(config, OperatorConfig):
        if is_in_use(config.state):
            return {party.name: (True, read_status(config.state))}
        command = f"fededauth {located.role} run --config {located.file}"
        return {party.name: (False, Status(f"Not running. Start it with: {command}", warnings))}
    answers = ask_each(
        party,
        config.broker,
        party.trust.daemons,
        lambda endpoint, peer: endpoint.ask(peer, Inquiry(), Status),
    )
    roster = party.held(Roster)
    warnings += tuple(
        f"The {role} lacks the current roster. {Roster.REMEDY}"
        for role, one in answers.items()
        if roster
        and isinstance(one, Status)
        and one.figures.get("roster_expiry_timestamp_seconds") != roster.expires
    )
    own = Status(f"{party.trust.federation} is in epoch {party.trust.epoch}", warnings)
    return {party.name: (True, own)} | {
        role: (False, Status(f"Unknown: {one}")) if isinstance(one, PeerError) else (True, one)
        for role, one in answers.items()
    }


def doctor(config: Configs = None, as_json: Json = False) -> None:
    """Check keys, disk, data, DNS, TLS, access rules, packet size and clock, and name the fix."""
    from fededauth.doctor import examine
    from fededauth.parties import config_files

    results: list[dict[str, Any]] = []
    for file in config_files(config):
        checks = []
        for check in examine(file):
            checks.append(check)
            if not as_json:
                print(f"{check.result:8}{check.name}: {check.detail}", flush=True)
                print(f"{'':8}{check.fix}\n" if check.fix else "", end="")
        results.append({"config": str(file), "checks": checks})
    if as_json:
        print_json({"parties": results})
    if any(check.result == "failed" for one in results for check in one["checks"]):
        raise typer.Exit(1)


def backup(
    archive: Annotated[Path, typer.Argument(help="The zip file to write.")],
    config: Annotated[Path, typer.Option("--config", "-c", help="The party's TOML file.")],
) -> None:
    """Save a party's state folder, also while it runs. Its keys go under a passphrase."""
    from fededauth.parties import locate
    from fededauth_protocol.backup import back_up

    back_up(locate(config).config.state, archive, _passphrase(confirm=True))
    print(f"Saved {archive}. Only the keys in it are encrypted: keep it as safe as the folder.")


def restore(
    archive: Annotated[Path, typer.Argument(help="A file from `backup`.")],
    state: Annotated[Path, typer.Option(help="A new or empty state folder.")],
) -> None:
    """Bring a state folder back. Never run it beside the one that it was saved from."""
    from fededauth_protocol import backup
    from fededauth_protocol.names import date_of

    manifest = backup.restore(archive, state, _passphrase(confirm=False))
    print(f"Restored {manifest.name} as of {date_of(manifest.created)} into {state}.")
    print("Its config's state, ca_file and certificate must lead to that folder.")


def _passphrase(*, confirm: bool) -> str:
    if passphrase := os.environ.get("FEDEDAUTH_PASSPHRASE"):
        return passphrase
    try:
        return str(
            typer.prompt("Passphrase", hide_input=True, confirmation_prompt=confirm, err=True)
        )
    except typer.Abort:
        raise InputError("No passphrase. Type one, or set FEDEDAUTH_PASSPHRASE.") from None


@audit.command()
def verify(
    folder: Annotated[Path, typer.Argument(help="A role's state folder, or a run.")],
    trust: Annotated[
        Path | None, typer.Option(help="Your own trust.json.  [default: the folder's]")
    ] = None,
    witness: Annotated[
        list[Path] | None,
        typer.Option(help="A site's state folder, a release or a head. May be repeated."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check that a log is whole, and that every update in a release had a valid tag."""
    from dataclasses import asdict

    from fededauth_protocol import auditing
    from fededauth_protocol.names import date_of

    try:
        report = auditing.verify(folder, trust, witness or [])
    except AuditError as error:
        if as_json:
            print_json({"intact": False, "fault": str(error)})
        raise
    if as_json:
        print_json({"intact": True} | asdict(report))
        return
    for role, count in report.entries.items():
        print(f"The {role}'s log is intact: {count} entries. Its key: {report.fingerprints[role]}")
    print(f"Signed heads that agree: {report.heads}")
    for moment in report.restores:
        print(f"A backup was restored on {date_of(moment)}.")
    for one in report.releases:
        print(
            f"The {'withdrawn ' * one.withdrawn}release of round {one.round}: each of its "
            f"{one.updates} updates, from {len(one.sites)} sites, had a valid tag."
        )
