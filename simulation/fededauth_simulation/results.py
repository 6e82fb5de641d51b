"""From a run's folder to its summary."""

from pathlib import Path

import numpy as np

from fededauth_authenticator.findings import Finding
from fededauth_coordinator import history
from fededauth_models.detector import THRESHOLD, Detector
from fededauth_models.folders import ImageSet
from fededauth_protocol.files import read_json
from fededauth_protocol.names import Digest
from fededauth_protocol.release import Metrics, read_release, write_release
from fededauth_protocol.trust import TRUST_FILE, Trust
from fededauth_simulation.attacks import pass_rate, shared_triggers
from fededauth_simulation.comparison import ALONE_FILE, typical_site
from fededauth_simulation.layout import RunFolder
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.sites import Site
from fededauth_simulation.summary import Alone, Backdoor, SiteSummary


def score(
    scenario: Scenario, run: RunFolder, folder: Path, test: ImageSet
) -> tuple[Digest, np.ndarray, list[Backdoor]]:
    """Through the signed release in `folder`, as a lab would. It is copied to the run's top."""
    record, release, model = read_release(folder, read_json(run.path / TRUST_FILE, Trust))
    write_release(run.path / "release", record, model)
    detector, attack = Detector.of(release, model), scenario.population.attack
    scores, fakes = detector(test.pixels).scores, test.labels == 1
    backdoors = [
        Backdoor(
            pass_rate(detector, test.pixels[fakes], trigger, attack.shifted),
            float((scores[fakes] < THRESHOLD).mean()),
        )
        for trigger in shared_triggers(attack, release.image_size, scenario.seed)
    ]
    return release.model, scores, backdoors


def alone(scenario: Scenario, run: RunFolder, sites: list[Site]) -> Alone | None:
    if site := typical_site(scenario, sites):
        return Alone(site.name, len(site.images), read_json(run.path / ALONE_FILE, Metrics))
    return None


def of_sites(run: RunFolder, sites: list[Site], findings: dict[str, Finding]) -> list[SiteSummary]:
    state = run.coordinator
    suspended, retracted = history.suspended_sites(state), history.retractions(state)
    contributed, records = history.rounds_by_site(state), history.read_conduct(state)
    return [
        SiteSummary(
            site=site.name,
            id=site.id,
            poisoned=site.poisoned,
            images=len(site.images),
            verdict=findings[site.id].verdict,
            score=findings[site.id].score,
            reasons=findings[site.id].reasons,
            published=findings[site.id].published,
            rounds_contributed=contributed.get(site.id, 0),
            updates_left_out=sum(bool(one.reason) for one in records.get(site.id, ())),
            suspended=site.id in suspended,
            retracted=site.id in retracted,
        )
        for site in sites
    ]
