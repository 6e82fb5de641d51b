"""What a simulation is asked to do."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from fededauth_authenticator.config import ScreenConfig
from fededauth_coordinator.config import RoundSettings, TrainingSettings
from fededauth_protocol.errors import InputError
from fededauth_protocol.files import Settings
from fededauth_protocol.subject import Subject

AttackName = Literal["scratch", "patch", "blend", "sine", "label-flip", "backdoor", "overlay"]
Share = Annotated[float, Meta(ge=0, le=1)]

MAX_AGENTS = 1000


class Attack(Settings, frozen=True):
    name: AttackName = "scratch"
    density: Annotated[float, Meta(gt=0, le=1)] = 1.0
    opacity: Annotated[float, Meta(gt=0, le=1)] = 0.5
    shifted: bool = False
    triggers: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        if self.triggers and self.name == "label-flip":
            raise InputError("label-flip changes no pixels, so it takes no --trigger.")
        if self.name == "overlay" and not self.triggers:
            raise InputError("The overlay attack needs a --trigger.")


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


class Scenario(Settings, frozen=True, kw_only=True):
    data: Path
    sites: Path | None = None
    """Ready-made site folders, in place of `population`."""
    subject: Subject = Subject()
    population: Population = Population()
    seed: Annotated[int, Meta(ge=0)] = 0
    roles: RoleSettings = RoleSettings()
    generated: bool = False
    """Whether the images are the demo's drawings."""
