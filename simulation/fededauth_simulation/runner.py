"""Run a scenario from start to report."""

import logging
import os
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from rich.progress import Progress

from fededauth_agent.ledger import is_decided
from fededauth_authenticator import report as screening_report
from fededauth_authenticator.findings import Finding
from fededauth_authenticator.ledger import read_findings, read_suspect_golden
from fededauth_authenticator.reference import read_golden
from fededauth_authenticator.review import read_dossiers
from fededauth_broker import mosquitto, server
from fededauth_broker.address import BrokerAddress
from fededauth_coordinator import history
from fededauth_coordinator.config import MIN_VALIDATION_PER_CLASS, RoundSettings
from fededauth_models.detector import THRESHOLD, Detector
from fededauth_models.folders import ImageSet, read_both_classes
from fededauth_models.listing import entries_of
from fededauth_models.metrics import measure
from fededauth_protocol.errors import InputError
from fededauth_protocol.files import read_json, write_atomically, write_config, write_json
from fededauth_protocol.names import digest_of
from fededauth_protocol.release import RECORD_FILE, Metrics, read_release, write_release
from fededauth_protocol.state import lock_folder
from fededauth_protocol.trust import Trust
from fededauth_simulation import demo
from fededauth_simulation.attacks import pass_rate, shared_triggers
from fededauth_simulation.comparison import Comparison
from fededauth_simulation.layout import RunFolder
from fededauth_simulation.processes import Processes, Worker
from fededauth_simulation.report import render_report
from fededauth_simulation.resumption import claim, cpu_seconds, metered, settings_of
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.sites import Site, make_sites
from fededauth_simulation.summary import Alone, Backdoor, Cost, SiteSummary, Summary
from fededauth_simulation.unscreened import grant_tags

log = logging.getLogger(__name__)

SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
SCREENING_REPORT_FILE = "screening.html"
_ALONE_FILE = "alone.json"
_PATIENCE = 1800.0
POOL = 2
"""Processes for the agents. Each may use every core, since a cohort often falls into one."""


def simulate(
    scenario: Scenario, out: Path, progress: Progress, broker: BrokerAddress | None = None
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
        simulation = _Simulation(scenario, run, sites, progress)
        with metered(run.path, started) as cost:
            simulation.federate(broker, cost)
            scores = simulation.score(test)
        summary = simulation.summarise(cost, test, scores)
        report = render_report(scenario, summary, test.labels, scores)
        write_atomically(run.path / REPORT_FILE, report.encode())
        write_json(run.path / SUMMARY_FILE, summary)
        return summary


class _Simulation:
    def __init__(
        self, scenario: Scenario, run: RunFolder, sites: list[Site], progress: Progress
    ) -> None:
        self._scenario, self._run, self._sites, self._progress = scenario, run, sites, progress
        self._trust: Trust = run.enrol(sites, scenario)
        self._threads = int(os.environ.get("OMP_NUM_THREADS", min(os.cpu_count() or 1, 8)))
        self._release = history.release_folder(run.coordinator, scenario.roles.rounds.count)
        self._notes: list[str] = []
        self._broker = ""
        self._model_digest: str | None = None
        self._findings: dict[str, Finding] = {}
        self._backdoors: list[Backdoor] = []
        honest = [site for site in sites if not site.poisoned and len(site.images) > 1]
        honest.sort(key=lambda site: len(site.images))
        self._typical = honest[len(honest) // 2] if honest and scenario.alone else None

    def federate(self, broker: BrokerAddress | None, cost: Cost) -> None:
        processes = Processes(self._run.path / "logs", self._threads)
        try:
            with processes:
                broker = self._reach(broker) if broker else self._start_broker(processes)
                comparing = self._start_comparison(processes)
                self._screen(processes, broker)
                rounds = self._fit_rounds()
                if rounds and not (self._release / RECORD_FILE).exists():
                    self._train(processes, broker, rounds, cost)
                if comparing:
                    processes.watch(lambda: comparing.finished, 1, _PATIENCE)
        finally:
            for result in filter(None, (worker.result for worker in processes.workers)):
                cost.bytes_up += result.bytes_up
                cost.bytes_down += result.bytes_down

    def score(self, test: ImageSet) -> np.ndarray | None:
        """Through the signed release, as a lab would."""
        if not (self._release / RECORD_FILE).exists():
            return None
        record, release, model = read_release(self._release, self._trust)
        write_release(self._run.path / "release", record, model)
        self._model_digest = release.model
        detector, population = Detector.of(release, model), self._scenario.population
        scores, fakes, attack = detector(test.pixels).scores, test.labels == 1, population.attack
        triggers = shared_triggers(attack, release.image_size, self._scenario.seed)
        self._backdoors = [
            Backdoor(
                pass_rate(detector, test.pixels[fakes], trigger, attack.shifted),
                float((scores[fakes] < THRESHOLD).mean()),
            )
            for trigger in triggers
        ]
        return scores

    def summarise(self, cost: Cost, test: ImageSet, scores: np.ndarray | None) -> Summary:
        findings, records = self._findings, history.read_conduct(self._run.coordinator)
        suspended = history.suspended_sites(self._run.coordinator)
        retracted, alone = history.retractions(self._run.coordinator), None
        if typical := self._typical:
            result = read_json(self._run.path / _ALONE_FILE, Metrics)
            alone = Alone(typical.name, len(typical.images), result)
        contributed = history.rounds_by_site(self._run.coordinator)
        left_out = {
            site: sum(bool(one.reason) for one in record) for site, record in records.items()
        }
        cost.participations = sum(contributed.values()) + sum(left_out.values())
        return Summary(
            sites=[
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
                    updates_left_out=left_out.get(site.id, 0),
                    suspended=site.id in suspended,
                    retracted=site.id in retracted,
                )
                for site in self._sites
            ],
            test=None if scores is None else measure(test.labels, scores),
            cost=cost,
            model_digest=self._model_digest,
            rounds=history.rounds_done(self._run.coordinator),
            learning_curve=history.learning_curve(self._run.coordinator),
            broker=self._broker,
            generated=self._scenario.generated,
            notes=self._notes,
            backdoors=self._backdoors,
            alone=alone,
        )

    def _reach(self, broker: BrokerAddress) -> BrokerAddress:
        try:
            broker.connect(10).close()
        except OSError as error:
            raise InputError(f"Cannot reach the broker at {broker}: {error}") from error
        self._broker = str(broker)
        return broker

    def _start_broker(self, processes: Processes) -> BrokerAddress:
        config = server.BrokerConfig(state=self._run.path / "broker", port=mosquitto.free_port())
        if mosquitto.find_mosquitto() is None:
            config = replace(config, program="amqtt")
            self._note("Mosquitto is not installed, so the slower embedded broker amqtt is used.")
        self._broker = config.program
        path = write_config(config.state / "broker.toml", config)
        worker = processes.start("broker", "broker", [path])
        mosquitto.wait_until_listening(worker.process, config.port, worker.log)
        return BrokerAddress(url=f"mqtt://{config.host}:{config.port}")

    def _start_comparison(self, processes: Processes) -> Worker | None:
        scenario, result = self._scenario, self._run.path / _ALONE_FILE
        if self._typical is None or result.exists():
            return None
        images, test = self._run.images(self._typical), scenario.data / "test"
        job = Comparison(images, test, result, scenario.subject, scenario.roles.training)
        config = write_config(result.with_suffix(".toml"), job)
        return processes.start("alone", "alone", [config], may_end=True)

    def _start_agents(self, processes: Processes, broker: BrokerAddress) -> None:
        by_size = sorted(self._sites, key=lambda site: len(site.images))
        configs = [self._run.agent_config(site, broker, self._threads) for site in by_size]
        for index in range(min(POOL, len(configs))):
            processes.start(f"agents-{index + 1}", "agents", configs[index::POOL])

    def _screen(self, processes: Processes, broker: BrokerAddress) -> None:
        run, sites = self._run, self._sites
        if not self._scenario.screening:
            self._note("Screening was off: every site got a tag.")
            self._findings = grant_tags(run, sites)
            self._start_agents(processes, broker)
            return
        config = run.authenticator_config(self._scenario, broker)
        authenticator = processes.start("authenticator", "authenticator", [config])
        self._start_agents(processes, broker)
        bar = self._progress.add_task("Screening sites", total=len(sites))

        def screened() -> int:
            count = len(read_findings(run.authenticator))
            self._progress.update(bar, completed=count)
            return count + (count == len(sites) and all(map(is_decided, map(run.site, sites))))

        processes.watch(screened, len(sites) + 1, _PATIENCE)
        processes.stop(authenticator)  # Tags are checked offline, and its memory is wanted.
        run.pass_on_tag_list()
        self._findings = read_findings(run.authenticator)
        findings = self._findings.values()
        for note in dict.fromkeys(note for finding in findings for note in finding.notes):
            self._note(note)
        dossiers, suspects = (
            read_dossiers(run.authenticator),
            read_suspect_golden(run.authenticator),
        )
        page = screening_report.render_report(dossiers, suspects)
        write_atomically(run.path / SCREENING_REPORT_FILE, page.encode())

    def _fit_rounds(self) -> RoundSettings | None:
        """Wait for every tagged site, so that a seed always gives the same cohorts."""
        rounds = self._scenario.roles.rounds
        tagged = sum(finding.verdict == "verified" for finding in self._findings.values())
        if tagged < rounds.smallest_cohort:
            self._note(
                f"Nothing was trained: {tagged} sites have a tag, and {rounds.rule} needs "
                f"{rounds.smallest_cohort}."
            )
            return None
        cohort = min(rounds.cohort_size, tagged)
        seed = int(digest_of(f"{self._scenario.seed} {rounds.seed}".encode())[-8:], 16)
        quorum = min(rounds.quorum_size, cohort)
        return replace(rounds, cohort=cohort, quorum=quorum, wait_for_sites=tagged, seed=seed)

    def _train(
        self, processes: Processes, broker: BrokerAddress, rounds: RoundSettings, cost: Cost
    ) -> None:
        state = self._run.coordinator
        config = self._run.coordinator_config(self._scenario, broker, rounds, self._threads)
        coordinator = processes.start("coordinator", "coordinator", [config], may_end=True)
        bar = self._progress.add_task("Training rounds", total=rounds.count)

        def steps() -> int:
            done = history.rounds_done(state)
            self._progress.update(bar, completed=done)
            left = (rounds.wait_for_sites or 0) - len(history.suspended_sites(state))
            if done < rounds.count and left < rounds.quorum_size:
                self._note(
                    f"Training stopped: suspensions left {left} sites, too few for a quorum."
                )
                return rounds.count + 1
            return done + coordinator.finished

        processes.watch(steps, rounds.count + 1, max(_PATIENCE, 3 * rounds.deadline_seconds))
        if result := coordinator.ended():
            cost.coordinator_cpu_s = round(cost.coordinator_cpu_s + result.cpu_s, 1)
            if result.error:
                self._note(result.error)

    def _note(self, text: str) -> None:
        log.warning(text)
        self._notes.append(text)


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
