"""Run a scenario from start to report."""

import logging
import time
from pathlib import Path

from rich.progress import Progress

from fededauth_authenticator.reference import read_golden
from fededauth_coordinator import history
from fededauth_coordinator.config import MIN_VALIDATION_PER_CLASS
from fededauth_models.folders import ImageSet, read_both_classes
from fededauth_models.listing import entries_of
from fededauth_models.metrics import measure
from fededauth_protocol.files import read_json, write_atomically, write_json
from fededauth_protocol.names import digest_of
from fededauth_protocol.release import RECORD_FILE
from fededauth_protocol.state import lock_folder
from fededauth_simulation import demo, results
from fededauth_simulation.federating import Federating
from fededauth_simulation.layout import RunFolder
from fededauth_simulation.placement import Network
from fededauth_simulation.report import render_report
from fededauth_simulation.resumption import claim, cpu_seconds, metered, settings_of
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.sites import Site, make_sites
from fededauth_simulation.summary import Backdoor, Summary

log = logging.getLogger(__name__)

SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"


def simulate(
    scenario: Scenario, out: Path, progress: Progress, network: Network | None = None
) -> Summary:
    """Runs, resumes, or for a finished run just reads its summary."""
    started = (time.monotonic(), cpu_seconds())
    run = RunFolder(out.absolute())
    if scenario.generated:
        claim(run.path, settings_of(scenario))
        _draw_corpus(scenario, progress)
    sites, test, data_digest = _read_inputs(scenario)
    if not scenario.generated:
        claim(run.path, settings_of(scenario) | {"images": data_digest})
    with lock_folder(run.path):
        if (run.path / SUMMARY_FILE).exists():
            log.info("%s is already finished", out)
            return read_json(run.path / SUMMARY_FILE, Summary)
        federating = Federating(scenario, run, sites, progress)
        digest, scores, backdoors = None, None, list[Backdoor]()
        with metered(run.path, started) as cost:
            federating.run(network or Network(), cost)
            if (federating.release / RECORD_FILE).exists():
                digest, scores, backdoors = results.score(scenario, run, federating.release, test)
        of_sites = results.of_sites(run, sites, federating.findings)
        cost.participations = sum(one.rounds_contributed + one.updates_left_out for one in of_sites)
        summary = Summary(
            sites=of_sites,
            test=None if scores is None else measure(test.labels, scores),
            cost=cost,
            model_digest=digest,
            rounds=history.rounds_done(run.coordinator),
            learning_curve=history.learning_curve(run.coordinator),
            broker=federating.broker,
            generated=scenario.generated,
            notes=federating.notes,
            backdoors=backdoors,
            alone=results.alone(scenario, run, sites),
        )
        report = render_report(scenario, summary, test.labels, scores)
        write_atomically(run.path / REPORT_FILE, report.encode())
        write_json(run.path / SUMMARY_FILE, summary)
        return summary


def _draw_corpus(scenario: Scenario, progress: Progress) -> None:
    sizes = demo.corpus_sizes(scenario.population.agents)
    bar = progress.add_task("Generating chip images", total=sum(sizes.values()))
    demo.generate_corpus(scenario.data, sizes, scenario.seed, lambda: progress.advance(bar))
    progress.update(bar, completed=sum(sizes.values()))


def _read_inputs(scenario: Scenario) -> tuple[list[Site], ImageSet, str]:
    """Everything is read here first, so that bad input is named before anything starts."""
    entries_of(scenario.data)
    rate = scenario.roles.policy.false_flag_rate
    folders = [read_golden(scenario.data / "golden", scenario.subject, rate)]
    for name, least in (("validation", MIN_VALIDATION_PER_CLASS), ("test", 1)):
        folders.append(read_both_classes(scenario.data / name, scenario.subject, least))
    sites = make_sites(scenario)
    digests = [images.digest() for images in folders]
    digests += [site.name + site.images.digest() for site in sites]
    return sites, folders[-1], digest_of(" ".join(digests).encode())
