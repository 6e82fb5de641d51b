"""Commands for a lab's bench: `inspect`, `release` and `data check`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fededauth.cli.options import Classes, Config, ImageSize, Json
from fededauth.cli.output import print_json
from fededauth.settings import subject_from

if TYPE_CHECKING:
    from fededauth_agent.config import AgentConfig
    from fededauth_agent.inspection.findings import Part

release = typer.Typer(help="Choose the model that judges this site's lots.", no_args_is_help=True)
data = typer.Typer(help="Look after image folders.", no_args_is_help=True)

_WHICH = "A round, the start of a digest, or a release's folder.  [default: the newest]"
_LISTED = 20


def inspect(
    folder: Annotated[Path, typer.Argument(metavar="LOT_DIR", help="Photos, at any depth.")],
    model: Annotated[
        Path | None, typer.Option(help="A release's folder.  [default: the site's pinned one]")
    ] = None,
    trust: Annotated[
        Path | None, typer.Option(help="The federation's trust.json.  [default: the site's]")
    ] = None,
    config: Config = Path("agent.toml"),
    report: Annotated[Path | None, typer.Option(help="Write the HTML report here.")] = None,
    table: Annotated[Path | None, typer.Option("--csv", help="Write a row a photo here.")] = None,
    parts: Annotated[
        Literal["name", "folder", "file"],
        typer.Option(help="What makes a part: names like u7_top.jpg, each folder, or each file."),
    ] = "name",
    lot: Annotated[str, typer.Option(help="The lot's name.  [default: the folder's]")] = "",
    lot_size: Annotated[
        int | None, typer.Option(help="How many parts it has, if these are a sample.")
    ] = None,
    item: Annotated[str, typer.Option(help="Maker, part number and date code.")] = "",
    lab: Annotated[str, typer.Option(help="For the report.")] = "",
    operator: Annotated[str, typer.Option(help="For the report.")] = "",
    note: Annotated[str, typer.Option(help="For the report.")] = "",
    as_json: Json = False,
) -> None:
    """Judge each part of a lot, and the lot, with a signed release. It needs no network."""
    import msgspec

    from fededauth.inspection import details_of, open_inspector
    from fededauth_agent.inspection.report import run_inspection

    details = details_of(lot_size, lot=lot, item=item, lab=lab, operator=operator, note=note)
    out, opening = sys.stdout.buffer, b'{"parts": [\n'
    before = opening

    def show(part: Part) -> None:
        """At once, so that nothing piles up."""
        nonlocal before
        if as_json:
            out.write(before + msgspec.json.encode(part))
            before = b",\n"
        else:
            score, why = ("", f" ({part.reason})") if part.reason else (f"{part.score:.3f}", "")
            print(f"{part.verdict:14}{score:7}{part.part}{why}")
        sys.stdout.flush()

    inspector = open_inspector(model, trust, config)
    found = run_inspection(inspector, folder, details, parts, show, report, table)
    if as_json:
        rest = msgspec.json.format(msgspec.json.encode(found)).removeprefix(b"{")
        out.write(opening * (before is opening) + b"\n]," + rest + b"\n")
        return
    for skipped in found.skipped:
        print(f"{'skipped':21}{skipped.file} ({skipped.reason})")
    print(f"\n{found.statement}")
    print(f"Report: {report}" if report else "For a report to print and sign, add --report FILE.")


@release.command("list")
def list_releases(config: Config = Path("agent.toml"), as_json: Json = False) -> None:
    """Show the releases that this site holds, and which one is pinned."""
    from fededauth_agent.releases import Releases
    from fededauth_protocol.names import date_of

    releases = Releases(_site(config))
    listed = releases.listed()
    if as_json:
        print_json({"releases": listed, "pins": releases.pins()})
        return
    for one in listed:
        marks = ", pinned" * one.pinned + ", WITHDRAWN" * one.withdrawn
        print(f"Round {one.round}, {date_of(one.created)}, {one.model[:23]}{marks}")
        print(f"  Right in validation: {one.rates.right}")
    if not listed:
        print("This site holds no release yet. Run the agent until it has one.")


@release.command()
def compare(
    images: Annotated[Path, typer.Argument(help="An image folder, best kept out of training.")],
    candidate: Annotated[str | None, typer.Option("--with", help=_WHICH)] = None,
    config: Config = Path("agent.toml"),
    as_json: Json = False,
) -> None:
    """Score another release beside the pinned one, on your own labelled photos."""
    from fededauth_agent import comparison

    found = comparison.compare(_site(config), images, candidate)
    if as_json:
        print_json(found)
        return
    for title, one in (("Pinned", found.pinned), ("Candidate", found.candidate)):
        print(f"{title}: round {one.round}")
        for name, share in one.rates.named():
            print(f"  {name:28}{share}")
    _print_some("Only the candidate gets right", found.mended)
    _print_some("Only the pinned one gets right", found.spoilt)
    if found.trained_on:
        print(f"{found.trained_on} of the photos are training images, which flatter a model.")
    print(f"The candidate against the pinned one: {found.outcome}.")
    print(f"To adopt it: fededauth release adopt {candidate or found.candidate.round}")


@release.command()
def adopt(
    which: Annotated[str | None, typer.Argument(metavar="RELEASE", help=_WHICH)] = None,
    by: Annotated[str | None, typer.Option(help="Your name.  [default: the login]")] = None,
    config: Config = Path("agent.toml"),
) -> None:
    """Pin a release. `inspect` uses it until you adopt another."""
    from fededauth_agent.releases import Releases
    from fededauth_protocol.names import check_line

    pinned = Releases(_site(config)).adopt(which, by and check_line(by, "name"))
    print(f"Pinned the release of round {pinned.rounds}: {pinned.model}")


@data.command()
def check(
    folder: Annotated[Path, typer.Argument(help="An image folder, or a CSV file of labels.")],
    image_size: ImageSize = None,
    classes: Classes = None,
    as_json: Json = False,
) -> None:
    """Count a folder's images, and name duplicates, conflicting labels and unreadable files."""
    from fededauth_models.survey import survey

    found = survey(folder, subject_from(image_size, classes))
    if as_json:
        print_json(found)
        return
    counts = " and ".join(f"{count:,} {name}" for name, count in found.counts.items())
    print(f"{counts} images. Cropped to a chip: {found.cropped:,}.")
    _print_some("Duplicates", [" = ".join(files) for files in found.duplicates])
    _print_some("Conflicting labels", [" = ".join(files) for files in found.conflicts])
    for title, files in (("Unreadable", found.unreadable), ("Unlabelled", found.unlabelled)):
        _print_some(title, [f"{one.file}: {one.reason}" for one in files])
    _print_some("Faults that stop its use", found.faults)


def _print_some(title: str, lines: list[str]) -> None:
    print(f"{title}: {len(lines):,}", *lines[:_LISTED], sep="\n  ")
    if len(lines) > _LISTED:
        print(f"  and {len(lines) - _LISTED:,} more, which --json lists")


def _site(config: Path) -> AgentConfig:
    from fededauth_agent.config import AgentConfig
    from fededauth_protocol.files import read_config

    return read_config(config, AgentConfig)
