"""Has one site train by itself, in a process of its own, while the others are screened."""

from pathlib import Path

from fededauth_models.folders import read_folder
from fededauth_models.recipes import TrainingSettings
from fededauth_protocol.files import Settings, write_json
from fededauth_protocol.subject import Subject
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.sites import Site

ALONE_FILE = "alone.json"


class Comparison(Settings, frozen=True):
    images: Path
    test: Path
    result: Path
    subject: Subject
    training: TrainingSettings

    def run(self) -> None:
        import torch

        from fededauth_models.alone import measure_alone

        torch.set_num_threads(1)  # It has the whole run's time, and shares the cores.
        own, test = (read_folder(folder, self.subject) for folder in (self.images, self.test))
        write_json(self.result, measure_alone(own, test, self.training))


def typical_site(scenario: Scenario, sites: list[Site]) -> Site | None:
    honest = [site for site in sites if not site.poisoned and len(site.images) > 1]
    honest.sort(key=lambda site: len(site.images))
    return honest[len(honest) // 2] if honest and scenario.alone else None
