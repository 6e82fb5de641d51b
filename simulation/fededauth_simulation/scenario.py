"""What a simulation is asked to do."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from msgspec import Meta

from fededauth_authenticator.config import ScreenConfig
from fededauth_coordinator.config import (
    DefenceSettings,
    ReleaseSettings,
    RoundSettings,
)
from fededauth_models.recipes import TrainingSettings
from fededauth_protocol.errors import InputError
from fededauth_protocol.files import Settings
from fededauth_protocol.names import MAX_AUTHENTICATORS
from fededauth_protocol.subject import Subject

Pattern = Literal["scratch", "patch", "blend", "sine"]
Lie = Literal["switch", "switch-flip", "scale", "sign-flip", "noise", "alie"]
AttackName = Literal[Pattern, "label-flip", "backdoor", "overlay", Lie]

MAX_AGENTS = 10_000


class Attack(Settings, frozen=True):
    name: AttackName = "scratch"
    density: Annotated[float, Meta(gt=0, le=1)] | None = None
    opacity: Annotated[float, Meta(gt=0, le=1)] = 0.5
    shifted: bool = False
    triggers: tuple[Path, ...] = ()
    pattern: Pattern | None = None
    """The trigger of `backdoor` or `switch`, if it is not a patch."""
    strength: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    """The factor on a liar's update."""

    def __post_init__(self) -> None:
        if self.triggers and not self.has_trigger:
            raise InputError(f"{self.name} changes no pixels, so it takes no --trigger.")
        if self.name == "overlay" and not self.triggers:
            raise InputError("The overlay attack needs a --trigger.")
        if self.pattern and (self.triggers or not self.is_backdoor):
            raise InputError("--pattern is for backdoor and switch, in place of a --trigger.")
        if self.strength and not self.lies:
            raise InputError(f"{self.name} trains as told, so it takes no --strength.")
        if self.density and not (self.has_trigger or self.flips):
            raise InputError(f"{self.name} changes no images, so it takes no --density.")

    @property
    def lies(self) -> bool:
        """Whether the site shows the authenticator clean images."""
        return self.name in get_args(Lie)

    @property
    def flips(self) -> bool:
        return self.name in ("label-flip", "switch-flip")

    @property
    def is_backdoor(self) -> bool:
        return self.name in ("backdoor", "switch")

    @property
    def has_trigger(self) -> bool:
        return self.is_backdoor or not (self.lies or self.flips)

    @property
    def share(self) -> float:
        """A backdoor needs clean images beside the triggered ones, or it teaches only a bias."""
        return self.density or (0.4 if self.name == "switch" else 1.0)


class Population(Settings, frozen=True):
    """How the training images are dealt out to sites, and what the sites do to them."""

    agents: Annotated[int, Meta(ge=1, le=MAX_AGENTS)] = 50
    poisoned: Annotated[int, Meta(ge=0)] = 0
    attack: Attack = Attack()
    split: Literal["random", "maker"] = "random"
    size_spread: Annotated[float, Meta(ge=0, le=5)] = 0.4
    cameras: bool = False
    one_class: Annotated[int, Meta(ge=0)] = 0
    label_noise: Annotated[float, Meta(ge=0, le=0.5)] = 0.0

    def __post_init__(self) -> None:
        if self.poisoned > self.agents:
            raise InputError(f"{self.poisoned} of {self.agents} sites cannot be poisoned.")
        if self.one_class > self.agents - self.poisoned:
            raise InputError(f"There are not {self.one_class} honest sites to give one class.")


class RoleSettings(ScreenConfig, frozen=True):
    """The tables of the roles' own configs that a simulation passes on to them."""

    rounds: RoundSettings = RoundSettings()
    training: TrainingSettings = TrainingSettings()
    defences: DefenceSettings = DefenceSettings()
    release: ReleaseSettings = ReleaseSettings()


class Scenario(Settings, frozen=True, kw_only=True):
    data: Path
    sites: Path | None = None
    """Ready-made site folders, in place of `population`."""
    subject: Subject = Subject()
    population: Population = Population()
    seed: Annotated[int, Meta(ge=0)] = 0
    roles: RoleSettings = RoleSettings()
    authenticators: Annotated[int, Meta(ge=1, le=MAX_AUTHENTICATORS)] = 1
    screening: bool = True
    """Without it, the simulation signs a tag for every site."""
    alone: bool = True
    """Whether a typical site also trains by itself, for comparison."""
    generated: bool = False
    """Whether the images are the demo's drawings."""
