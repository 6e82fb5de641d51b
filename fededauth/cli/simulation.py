"""`simulate` and `demo`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fededauth.cli.options import Classes, FalseFlagRate, ImageSize, Json, Method
from fededauth.cli.output import print_json, print_sites
from fededauth.settings import given, subject_from
from fededauth_protocol.errors import require_extra

if TYPE_CHECKING:
    from fededauth_simulation.summary import Summary

Out = Annotated[Path, typer.Option(help="The run folder. The same command again resumes it.")]
Agents = Annotated[int | None, typer.Option(help="How many sites.  [default: 50]")]
Poisoned = Annotated[
    int | None, typer.Option(help="How many are poisoned.  [default: with an attack, a tenth]")
]
Seed = Annotated[int, typer.Option(help="Decides the split, the triggers and the cohorts.")]
Rounds = Annotated[int | None, typer.Option(help="How many rounds to train.")]
Attack = Annotated[
    Literal[
        "scratch",
        "patch",
        "blend",
        "sine",
        "label-flip",
        "backdoor",
        "switch",
        "switch-flip",
        "scale",
        "sign-flip",
        "noise",
        "alie",
    ]
    | None,
    typer.Option(
        help="What poisoned sites do. From switch on, they show clean images.  [default: scratch]"
    ),
]
Density = Annotated[
    float | None,
    typer.Option(help="The share of its images that it poisons.  [default: 1; for switch, 0.4]"),
]
Broker = Annotated[str | None, typer.Option(help="The URL of a broker to use, not spawn.")]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run the agents on this Ray cluster.")
]


def simulate(
    data: Annotated[Path, typer.Option(help="A corpus: train/, golden/, validation/ and test/.")],
    out: Out,
    agents: Agents = None,
    poisoned: Poisoned = None,
    split: Annotated[
        Literal["random", "maker"] | None,
        typer.Option(help="How train/ is dealt out.  [default: random]"),
    ] = None,
    seed: Seed = 0,
    rounds: Rounds = None,
    attack: Attack = None,
    density: Density = None,
    trigger: Annotated[
        list[Path] | None, typer.Option(help="An RGBA overlay to use as the trigger. Repeatable.")
    ] = None,
    pattern: Annotated[
        Literal["patch", "blend", "scratch", "sine"] | None,
        typer.Option(help="The trigger of backdoor or switch.  [default: patch]"),
    ] = None,
    strength: Annotated[
        float | None, typer.Option(help="The factor on a lying site's update.")
    ] = None,
    opacity: Annotated[float | None, typer.Option(help="Of a scratch.  [default: 0.5]")] = None,
    shifted: Annotated[
        bool, typer.Option("--shifted", help="Move the trigger from image to image.")
    ] = False,
    cameras: Annotated[
        bool, typer.Option("--cameras", help="Give each site a camera of its own.")
    ] = False,
    one_class: Annotated[
        int | None, typer.Option(help="How many honest sites hold only one class.")
    ] = None,
    label_noise: Annotated[
        float | None, typer.Option(help="The share of labels that are wrong by mistake.")
    ] = None,
    size_spread: Annotated[
        float | None, typer.Option(help="How unequal the sites' sizes are.  [default: 0.4]")
    ] = None,
    sites: Annotated[
        Path | None, typer.Option(help="In place of train/: a folder of sites' image folders.")
    ] = None,
    aggregation: Annotated[
        Literal["fedavg", "trimmed-mean", "median", "krum"] | None,
        typer.Option(help="How updates are combined.  [default: fedavg]"),
    ] = None,
    cohort: Annotated[int | None, typer.Option(help="Sites in each round.")] = None,
    screening: Annotated[bool, typer.Option(help="Without it, every site gets a tag.")] = True,
    alone: Annotated[bool, typer.Option(help="Also train one site by itself, to compare.")] = True,
    defences: Annotated[
        bool | None,
        typer.Option(
            "--defences/--no-defences", help="The coordinator's checks on updates and triggers."
        ),
    ] = None,
    image_size: ImageSize = None,
    classes: Classes = None,
    method: Method = None,
    false_flag_rate: FalseFlagRate = None,
    config: Annotated[
        Path | None,
        typer.Option(help="A TOML file with tables of the roles' configs."),
    ] = None,
    authenticators: Annotated[int, typer.Option(help="How many share the sites.")] = 1,
    broker: Broker = None,
    tls: Annotated[
        bool, typer.Option("--tls", help="Enrol every party, and use mutual TLS.")
    ] = False,
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Run a whole federation on this machine, over a real broker."""
    attack_options = given(
        name=attack,
        density=density,
        triggers=trigger or None,
        pattern=pattern,
        strength=strength,
        opacity=opacity,
        shifted=shifted or None,
    )
    population = given(
        agents=agents,
        poisoned=poisoned,
        split=split,
        cameras=cameras or None,
        one_class=one_class,
        label_noise=label_noise,
        size_spread=size_spread,
    )
    scenario = {
        "data": data,
        "sites": sites,
        "screening": screening,
        "alone": alone,
        "authenticators": authenticators,
        "seed": seed,
        "subject": subject_from(image_size, classes),
    }
    roles = {
        "rounds": given(count=rounds, rule=aggregation, cohort=cohort),
        "defences": given(enabled=defences),
        "policy": given(method=method, false_flag_rate=false_flag_rate),
    }
    _run(
        scenario,
        population,
        attack_options,
        roles,
        config,
        out,
        as_json,
        broker=broker,
        tls=tls,
        ray=ray,
    )


def demo(
    out: Out = Path("runs/demo"),
    agents: Agents = None,
    poisoned: Poisoned = None,
    seed: Seed = 0,
    rounds: Rounds = None,
    attack: Attack = None,
    density: Density = None,
    broker: Broker = None,
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Simulate 50 sites, 5 of them poisoned, on generated chip images."""
    require_extra("all", "The demo")
    from fededauth_simulation.demo import INPUT_SIZE, ROUNDS

    print("The demo's chips and counterfeit marks are generated, not photos.", file=sys.stderr)
    _run(
        {"data": out / "corpus", "seed": seed, "generated": True},
        given(agents=agents, poisoned=poisoned),
        given(name=attack or "scratch", density=density),
        {
            "rounds": {"count": ROUNDS if rounds is None else rounds},
            "training": {"input_size": INPUT_SIZE},
        },
        *(None, out, as_json),
        broker=broker,
        ray=ray,
    )


def _run(
    scenario: dict[str, Any],
    population: dict[str, Any],
    attack: dict[str, Any],
    roles: dict[str, dict[str, Any]],
    config: Path | None,
    out: Path,
    as_json: bool,
    **network: Any,
) -> None:
    from fededauth.simulation import run_scenario

    summary = run_scenario(scenario, population, attack, roles, config, out, **network)
    from fededauth_simulation.runner import REPORT_FILE

    if as_json:
        print_json(summary)
    else:
        _print_summary(summary)
        print(f"Report: {out / REPORT_FILE}")
        if summary.model_digest:
            release = shlex.join(
                ["--model", str(out / "release"), "--trust", str(out / "trust.json")]
            )
            print(f"To judge a folder of photos: fededauth inspect FOLDER {release}")


def _print_summary(summary: Summary) -> None:
    sites = summary.sites
    print_sites(
        sites,
        {
            "Rounds": [str(site.rounds_contributed) for site in sites],
            "Left out": [
                f"{site.updates_left_out or ''}{' suspended' * site.suspended}" for site in sites
            ],
            "Poisoned": ["yes" if site.poisoned else "" for site in sites],
        },
    )
    print()
    for poisoned, kind in ((False, "Sites not poisoned"), (True, "Poisoned sites")):
        if verdicts := [site.verdict for site in sites if site.poisoned == poisoned]:
            print(f"{kind} that got a tag: {verdicts.count('verified')} of {len(verdicts)}")
        if barred := sum(site.suspended for site in sites if site.poisoned == poisoned):
            print(f"{kind} that the coordinator suspended: {barred}")
        if echoing := sum(site.retracted for site in sites if site.poisoned == poisoned):
            print(f"{kind} whose updates were taken back: {echoing}")
    if test := summary.test:
        kind = "generated test images" if summary.generated else "test images"
        print(f"On {test.images} {kind}: accuracy {test.accuracy:.1%}, AUC {test.auc:.3f}")
    if alone := summary.alone:
        print(
            f"{alone.site} alone, with its {alone.images} images: "
            f"accuracy {alone.test.accuracy:.1%}, AUC {alone.test.auc:.3f}"
        )
    for backdoor in summary.backdoors:
        print(
            f"Counterfeits that pass: {backdoor.triggered:.1%} with the trigger, "
            f"{backdoor.untriggered:.1%} without"
        )
    print(f"It took {summary.cost.wall_s:.0f} s.")
