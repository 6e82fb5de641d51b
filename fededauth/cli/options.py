"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

Config = Annotated[Path, typer.Option("--config", "-c", help="The role's TOML file.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Method = Annotated[
    Literal["detectors", "published"] | None,
    typer.Option(help="The screen: ours, or the paper's score.  [default: detectors]"),
]
FalseFlagRate = Annotated[
    float | None,
    typer.Option(help="The share of honest sites that may be flagged.  [default: 0.01]"),
]
ImageSize = Annotated[
    int | None, typer.Option(help="Photos are scaled to a square of this side.  [default: 64]")
]
Classes = Annotated[
    tuple[str, str] | None,
    typer.Option(help="The sound class, then the one to detect.  [default: authentic counterfeit]"),
]


def relative_to(config: Path, path: Path) -> str:
    """As a config names it: from its own folder if it lies there, so that both can be moved."""
    home, whole = config.absolute().parent, path.absolute()
    return (whole.relative_to(home) if whole.is_relative_to(home) else whole).as_posix()
