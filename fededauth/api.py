"""The Python API. Functions import what they need when called, so the package loads at once.

A wrong argument, file or folder raises `InputError`, and a missing extra `SetupError`.
"""

# So that inspect.signature works, though the types of the extras are not imported.
from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from fededauth.settings import given, settings_from, subject_from
from fededauth_protocol.errors import InputError, require_extra

if TYPE_CHECKING:
    from fededauth_agent.inspection.findings import Inspection, Part
    from fededauth_authenticator.findings import SiteFinding
    from fededauth_authenticator.outside import Embedded
    from fededauth_coordinator.gate import TagGate
    from fededauth_simulation.scenario import AttackName
    from fededauth_simulation.summary import Summary

PathLike = str | Path


def inspect(
    folder: PathLike,
    *,
    model: PathLike | None = None,
    trust: PathLike | None = None,
    config: PathLike = "agent.toml",
    report: PathLike | None = None,
    csv: PathLike | None = None,
    parts: Literal["name", "folder", "file"] = "name",
    lot: str = "",
    lot_size: int | None = None,
    item: str = "",
    lab: str = "",
    operator: str = "",
    note: str = "",
) -> Inspection:
    """Judge the photos in `folder`, as `fededauth inspect` does. The base install is enough.

    Give `model`, a release's folder, and `trust`, a trust.json. An enrolled site gives neither,
    and its `config` leads to the pinned release. The result has the fields of the command's JSON.
    """
    from msgspec.structs import asdict

    from fededauth.inspection import details_of, open_inspector
    from fededauth_agent.inspection.findings import Inspection
    from fededauth_agent.inspection.report import run_inspection

    if parts not in ("name", "folder", "file"):
        raise InputError(f"parts must be 'name', 'folder' or 'file', not {parts!r}.")
    details = details_of(lot_size, lot=lot, item=item, lab=lab, operator=operator, note=note)
    inspector = open_inspector(_path(model), _path(trust), Path(config))
    found: list[Part] = []
    whole = run_inspection(
        inspector, Path(folder), details, parts, found.append, _path(report), _path(csv)
    )
    return Inspection(**asdict(whole), parts=found)


def screen(
    golden: PathLike,
    sites: Sequence[PathLike],
    *,
    false_flag_rate: float | None = None,
    config: PathLike | None = None,
    image_size: int | None = None,
    classes: tuple[str, str] | None = None,
) -> list[SiteFinding]:
    """The authenticator's verdict on each image folder, as `fededauth screen` gives it.

    `config` is a TOML file with [encoder] and [policy]. It needs the `authenticator` extra.
    """
    require_extra("authenticator", "Screening")
    from fededauth_authenticator.config import ScreenConfig
    from fededauth_authenticator.offline import screen_offline

    if isinstance(sites, str | Path):
        raise InputError("Give the sites as a list of folders.")
    policy = given(false_flag_rate=false_flag_rate)
    settings = settings_from(ScreenConfig, {"policy": policy}, _path(config))
    folders, subject = [*map(Path, sites)], subject_from(image_size, classes)
    return [one.finding for one in screen_offline(Path(golden), folders, settings, subject)[0]]


def screen_embeddings(
    golden: Embedded, sites: Mapping[str, Embedded], *, false_flag_rate: float | None = None
) -> list[SiteFinding]:
    """Screen another pipeline's embeddings by the published score.

    Each set is a pair: an array [image, width], and labels of 0 (sound) or 1. Unlike `screen`, it
    also flags honest labs with one maker or their own camera. It needs the `authenticator` extra.
    """
    require_extra("authenticator", "Screening")
    from fededauth_authenticator import outside
    from fededauth_authenticator.config import Policy

    policy = settings_from(Policy, given(false_flag_rate=false_flag_rate))
    return outside.screen_embeddings(golden, sites, policy)


def simulate(
    data: PathLike,
    out: PathLike,
    *,
    agents: int | None = None,
    poisoned: int | None = None,
    attack: AttackName | None = None,
    density: float | None = None,
    triggers: Sequence[PathLike] = (),
    split: Literal["random", "maker"] | None = None,
    sites: PathLike | None = None,
    rounds: int | None = None,
    seed: int = 0,
    screening: bool = True,
    alone: bool = True,
    config: PathLike | None = None,
    image_size: int | None = None,
    classes: tuple[str, str] | None = None,
    authenticators: int = 1,
    ray: str | None = None,
    progress: bool = False,
) -> Summary:
    """Run or resume a whole federation on the corpus `data`, as `fededauth simulate` does.

    Arguments mean what the command's options do, and the result is its `summary.json`. The release
    is then in `out/release`. It needs the `all` extra.
    """
    from fededauth.simulation import run_scenario

    scenario = {"data": Path(data), "sites": _path(sites), "seed": seed, "alone": alone}
    return run_scenario(
        scenario
        | {
            "screening": screening,
            "authenticators": authenticators,
            "subject": subject_from(image_size, classes),
        },
        given(agents=agents, poisoned=poisoned, split=split),
        given(name=attack, density=density, triggers=[*map(Path, triggers)] or None),
        {"rounds": given(count=rounds)},
        _path(config),
        Path(out),
        ray=ray,
        progress=progress,
    )


def make_ticket(state: PathLike, context: str, payload: bytes) -> bytes:
    """At a site: sign for an update that another framework will carry, and attach the site's tag.

    `state` is the agent's state folder, and `context` is the one that the server gave `tag_gate`.
    """
    from fededauth_agent.tickets import make_ticket

    return make_ticket(Path(state), context, payload)


def tag_gate(folder: PathLike, context: str) -> TagGate:
    """At a server: the check for one round. Its `admit(ticket, payload)` gives the site's tag, or
    raises `PeerError`.

    `folder` holds trust.json, roster.json and the tag lists. Never use a `context` twice.
    """
    from fededauth_coordinator.gate import TagGate

    return TagGate(Path(folder), context)


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)
