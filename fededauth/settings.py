"""How the options of a command or function become checked settings."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fededauth_protocol.errors import InputError

if TYPE_CHECKING:
    from fededauth_protocol.subject import Subject


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def settings_from[T](kind: type[T], options: dict[str, Any], config: Path | None = None) -> T:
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


def subject_from(image_size: int | None, classes: tuple[str, str] | None) -> Subject:
    from fededauth_protocol.subject import Subject

    return settings_from(Subject, given(image_size=image_size, classes=classes))
