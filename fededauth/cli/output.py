"""What commands print. Names of files and sites are always plain text, never markup."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fededauth_authenticator.findings import SiteFinding
    from fededauth_protocol.messages import Influence
    from fededauth_simulation.summary import SiteSummary

_STYLES = {"verified": "green", "review": "yellow", "rejected": "red", "insufficient": "yellow"}


def print_json(value: object) -> None:
    import msgspec

    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def print_influence(site: str, found: Influence, as_json: bool) -> None:
    from msgspec.structs import asdict

    if as_json:
        print_json({"site": site} | asdict(found))
        return
    print(f"Updates of {site} that counted: {found.updates}")
    for kind, rounds in (("Standing", found.releases), ("Withdrawn", found.withdrawn)):
        print(f"{kind} releases with them:", ", ".join(f"round {n}" for n in rounds) or "none")
    if found.safe_round is not None:
        target = f"round {found.safe_round}" if found.safe_round else "the pretrained model"
        print(f"Its first is in round {found.first_round}. A rollback would go to {target}.")


def print_sites(
    sites: Sequence[SiteFinding | SiteSummary], extra: dict[str, list[str]] | None = None
) -> None:
    """Most suspect first. `extra` gives further columns, in the order of `sites`."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    extra = extra or {}
    numbers = [Column(name, justify="right") for name in ("Images", "Score", *"FMCS", *extra)]
    table = Table(
        Column("Site", overflow="fold"),
        "Verdict",
        *numbers,
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    ranked = sorted(enumerate(sites), key=lambda item: -item[1].score)
    for index, site in ranked:
        figures = [""] * 4
        if f := site.published:
            values = (f.outlier_fraction, f.mean_shift, f.micro_cluster, f.suspicion)
            figures = [f"{value:.2f}" for value in values]
        table.add_row(
            Text(site.site),
            Text(site.verdict, _STYLES[site.verdict]),
            *(str(site.images), f"{site.score:.2f}", *figures),
            *(column[index] for column in extra.values()),
        )
    Console().print(table)
    for _, site in ranked:
        if site.reasons:
            print(f"{site.site}:", *site.reasons, sep="\n  ")
