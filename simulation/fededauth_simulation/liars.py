"""Sites that show clean images to the authenticator, and then do something else in training."""

from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from fededauth_agent.config import AgentConfig
from fededauth_agent.daemon import Agent
from fededauth_agent.jobs import Learn
from fededauth_agent.workbench import Workbench
from fededauth_models.deltas import decode, encode, is_statistic
from fededauth_models.folders import ImageSet
from fededauth_protocol.files import read_json, write_atomically, write_json
from fededauth_protocol.tensors import Array, pack, unpack
from fededauth_simulation.scenario import AttackName

_PLAN_FILE = "lie.json"
_IMAGES_FILE = "lie.safetensors"
_STRENGTHS = {"scale": 20.0, "sign-flip": 1.0, "noise": 5.0, "alie": 1.5}
_ALIE_SAMPLES = 3


class Plan(msgspec.Struct, frozen=True):
    attack: AttackName
    strength: float | None


def write_lie(state: Path, plan: Plan, images: ImageSet) -> None:
    write_atomically(state / _IMAGES_FILE, images.snapshot())
    write_json(state / _PLAN_FILE, plan)


def make_agent(config: AgentConfig, bench: Workbench) -> Agent:
    return (Liar if (config.state / _PLAN_FILE).exists() else Agent)(config, bench)


class Liar(Agent):
    def __init__(self, config: AgentConfig, bench: Workbench) -> None:
        super().__init__(config, bench)
        self._plan = read_json(config.state / _PLAN_FILE, Plan)
        self._hidden = config.state / _IMAGES_FILE

    async def learn(self, job: Learn) -> bytes:
        random, deltas = np.random.default_rng(job.recipe.seed), []
        for _ in range(_ALIE_SAMPLES if self._plan.attack == "alie" else 1):
            recipe = replace(job.recipe, seed=int(random.integers(2**31)))
            trained = await super().learn(replace(job, snapshot=self._hidden, recipe=recipe))
            deltas.append(decode(unpack(trained)))
        # BatchNorm's statistics stay true: a forged variance would give the attack away.
        forged = {
            name: tensor
            if is_statistic(name)
            else forge(self._plan, np.stack([delta[name] for delta in deltas]), random)
            for name, tensor in deltas[0].items()
        }
        return pack(encode(forged, job.recipe.precision))


def forge(plan: Plan, trained: Array, random: np.random.Generator) -> Array:
    """One tensor of a hostile update, from a stack of what training gave."""
    strength = plan.strength or _STRENGTHS.get(plan.attack, 1.0)
    forged: Array = strength * trained[0]
    match plan.attack:
        case "sign-flip":
            forged = -forged
        case "noise":
            forged = np.sqrt(np.mean(forged**2)) * random.standard_normal(forged.shape, np.float32)
        case "alie":  # "A Little Is Enough" (Baruch et al., 2019).
            forged = trained.mean(0) - strength * trained.std(0, ddof=1)
    return forged
