"""Options that several commands share, and how options become settings."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer

from fededauth_protocol.errors import InputError

if TYPE_CHECKING:
    from fededauth_protocol.subject import Subject

T = TypeVar("T")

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


def subject_from(image_size: int | None, classes: tuple[str, str] | None) -> "Subject":
    from fededauth_protocol.subject import Subject

    return settings_from(Subject, given(image_size=image_size, classes=classes))


def relative_to(config: Path, path: Path) -> str:
    """As a config names it: from its own folder if it lies there, so that both can be moved."""
    home, whole = config.absolute().parent, path.absolute()
    return (whole.relative_to(home) if whole.is_relative_to(home) else whole).as_posix()


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def settings_from(kind: type[T], options: dict[str, Any], config: Path | None = None) -> T:
    """With a config file, `options` are tables whose keys replace the file's."""
    import msgspec

    from fededauth_protocol.files import read_config

    if config:
        tables = msgspec.structs.asdict(read_config(config, kind))  # type: ignore[arg-type]
        options = tables | {
            name: msgspec.structs.asdict(tables[name]) | table for name, table in options.items()
        }
    try:
        return msgspec.convert(options, kind)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at ")
        key = where.strip("`").rpartition(".")[2].replace("_", "-")
        option = {"count": "rounds", "rounds": "cohort"}.get(key, key)
        raise InputError(f"--{option}: {problem}.") from error
