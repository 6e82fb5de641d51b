"""Run a scenario from start to report."""

import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace
from rich.progress import Progress

from fededauth_agent.ledger import is_decided
from fededauth_authenticator import report as screening_report
from fededauth_authenticator.ledger import read_findings, read_suspect_golden
from fededauth_authenticator.reference import read_golden
from fededauth_authenticator.review import read_dossiers
from fededauth_broker import server
from fededauth_broker.address import BrokerAddress
from fededauth_coordinator import ledger
from fededauth_coordinator.config import MIN_VALIDATION_PER_CLASS, RoundSettings
from fededauth_models.folders import ImageSet, entries_of, read_both_classes
from fededauth_models.metrics import measure
from fededauth_models.runtime import OnnxModel
from fededauth_protocol.errors import InputError
from fededauth_protocol.federation import Trust
from fededauth_protocol.files import read_json, write_atomically, write_json
from fededauth_protocol.names import digest_of
from fededauth_protocol.release import RECORD_FILE, read_release, write_release
from fededauth_protocol.state import lock_folder
from fededauth_simulation import demo
from fededauth_simulation.layout import RunFolder, write_config
from fededauth_simulation.processes import Processes
from fededauth_simulation.report import render_report
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.sites import Site, make_sites
from fededauth_simulation.summary import Cost, SiteSummary, Summary

log = logging.getLogger(__name__)

SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
SCREENING_REPORT_FILE = "screening.html"
_SETTINGS_FILE = "settings.json"
_COST_FILE = "cost.json"
_PATIENCE = 1800.0
POOL = 4
"""Processes for the agents. With fewer, a cohort often falls into one while a core stands idle."""


def simulate(
    scenario: Scenario, out: Path, progress: Progress, broker: BrokerAddress | None = None
) -> Summary:
    """Runs, resumes, or for a finished run just reads its summary."""
    started = (time.monotonic(), _cpu_seconds())
    run = RunFolder(out.absolute())
    if scenario.generated:
        _claim(run.path, _settings_of(scenario))
        _draw_corpus(scenario, progress)
    sites, test, data_digest = _read_inputs(scenario)
    if not scenario.generated:
        _claim(run.path, _settings_of(scenario) | {"images": data_digest})
    with lock_folder(run.path):
        if (run.path / SUMMARY_FILE).exists():
            log.info("%s is already finished", out)
            return read_json(run.path / SUMMARY_FILE, Summary)
        simulation = _Simulation(scenario, run, sites, progress)
        with _metered(run.path, started) as cost:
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
        self._trust: Trust = run.enrol(sites, scenario.subject)
        self._threads = max(1, (os.cpu_count() or 1) // POOL)
        self._release = ledger.release_folder(run.coordinator, scenario.roles.rounds.count)
        self._notes: list[str] = []
        self._broker = ""
        self._model_digest: str | None = None

    def federate(self, broker: BrokerAddress | None, cost: Cost) -> None:
        processes = Processes(self._run.path / "logs", self._threads)
        try:
            with processes:
                broker = self._reach(broker) if broker else self._start_broker(processes)
                rounds = self._fit_rounds(self._screen(processes, broker))
                if rounds and not (self._release / RECORD_FILE).exists():
                    self._train(processes, broker, rounds)
        finally:
            for result in filter(None, (worker.result for worker in processes.workers)):
                cost.bytes_up += result.bytes_up
                cost.bytes_down += result.bytes_down

    def score(self, test: ImageSet) -> np.ndarray | None:
        """The only use of the test images, and through the signed release, as a lab would."""
        if not (self._release / RECORD_FILE).exists():
            return None
        record, release, model = read_release(self._release, self._trust)
        write_release(self._run.path / "release", record, model)
        self._model_digest = release.model
        return OnnxModel(model, release.image_size)(test.pixels)[:, 1]

    def summarise(self, cost: Cost, test: ImageSet, scores: np.ndarray | None) -> Summary:
        findings = read_findings(self._run.authenticator)
        contributed = ledger.rounds_by_site(self._run.coordinator)
        cost.participations = sum(contributed.values())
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
                )
                for site in self._sites
            ],
            test=None if scores is None else measure(test.labels, scores),
            cost=cost,
            model_digest=self._model_digest,
            rounds=ledger.rounds_done(self._run.coordinator),
            learning_curve=ledger.learning_curve(self._run.coordinator),
            broker=self._broker,
            generated=self._scenario.generated,
            notes=self._notes,
        )

    def _reach(self, broker: BrokerAddress) -> BrokerAddress:
        try:
            socket.create_connection((broker.host, broker.port), timeout=10).close()
        except OSError as error:
            raise InputError(f"Cannot reach the broker at {broker}: {error}") from error
        self._broker = str(broker)
        return broker

    def _start_broker(self, processes: Processes) -> BrokerAddress:
        config = server.BrokerConfig(state=self._run.path / "broker", port=server.free_port())
        if server.find_mosquitto() is None:
            config = replace(config, program="amqtt")
            self._note("Mosquitto is not installed, so the slower embedded broker amqtt is used.")
        self._broker = config.program
        path = write_config(config.state / "broker.toml", config)
        worker = processes.start("broker", "broker", [path])
        server.wait_until_listening(worker.process, config.port, worker.log)
        return BrokerAddress(url=f"mqtt://{server.HOST}:{config.port}")

    def _screen(self, processes: Processes, broker: BrokerAddress) -> int:
        """Returns how many sites got a tag."""
        run = self._run
        config = run.authenticator_config(self._scenario, broker)
        authenticator = processes.start("authenticator", "authenticator", [config])
        by_size = sorted(self._sites, key=lambda site: len(site.images))
        configs = [run.agent_config(site, broker, self._threads) for site in by_size]
        for index in range(min(POOL, len(configs))):
            processes.start(f"agents-{index + 1}", "agents", configs[index::POOL])
        bar = self._progress.add_task("Screening sites", total=len(configs))

        def screened() -> int:
            count = len(read_findings(run.authenticator))
            self._progress.update(bar, completed=count)
            return count + (count == len(configs) and all(map(is_decided, map(run.site, by_size))))

        processes.watch(screened, len(configs) + 1, _PATIENCE)
        processes.stop(authenticator)  # Tags are checked offline, and its memory is wanted.
        findings = read_findings(run.authenticator).values()
        for note in dict.fromkeys(note for finding in findings for note in finding.notes):
            self._note(note)
        dossiers, suspects = (
            read_dossiers(run.authenticator),
            read_suspect_golden(run.authenticator),
        )
        page = screening_report.render_report(dossiers, suspects)
        write_atomically(run.path / SCREENING_REPORT_FILE, page.encode())
        return sum(finding.verdict == "verified" for finding in findings)

    def _fit_rounds(self, tagged: int) -> RoundSettings | None:
        """Wait for every tagged site, so that a seed always gives the same cohorts."""
        rounds = self._scenario.roles.rounds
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

    def _train(self, processes: Processes, broker: BrokerAddress, rounds: RoundSettings) -> None:
        config = self._run.coordinator_config(self._scenario, broker, rounds, self._threads)
        coordinator = processes.start("coordinator", "coordinator", [config])
        bar = self._progress.add_task("Training rounds", total=rounds.count)

        def steps() -> int:
            done = ledger.rounds_done(self._run.coordinator)
            self._progress.update(bar, completed=done)
            return done + bool(coordinator.ended())

        patience = max(_PATIENCE, 3 * rounds.deadline_seconds)
        processes.watch(steps, rounds.count + 1, patience, may_end=coordinator)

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


def _settings_of(scenario: Scenario) -> dict[str, object]:
    """As flat keys. Paths are left out: files may move, and their content is compared."""

    def flatten(prefix: str, table: dict[str, object]) -> Iterator[tuple[str, object]]:
        for key, value in table.items():
            if isinstance(value, dict):
                yield from flatten(f"{prefix}{key}.", value)
            elif value is not None:
                yield prefix + key, value

    encoded = msgspec.json.encode(scenario, enc_hook=lambda _: None)
    return dict(flatten("", msgspec.json.decode(encoded)))


def _claim(folder: Path, settings: dict[str, object]) -> None:
    """Take a new folder, or one that holds this very run. Nothing else is ever overwritten."""
    if (folder / _SETTINGS_FILE).exists():
        old = read_json(folder / _SETTINGS_FILE, dict[str, object])
        if changed := [key for key in settings | old if settings.get(key) != old.get(key)]:
            raise InputError(
                f"{folder} holds a run that differs in: {', '.join(changed)}. Choose another --out."
            )
    elif folder.exists() and entries_of(folder):
        raise InputError(f"{folder} is not empty, and holds no run. Choose another --out.")
    else:
        write_json(folder / _SETTINGS_FILE, settings)


@contextmanager
def _metered(folder: Path, started: tuple[float, float]) -> Iterator[Cost]:
    cost = read_json(folder / _COST_FILE, Cost) if (folder / _COST_FILE).exists() else Cost()
    try:
        yield cost
    finally:
        cost.wall_s = round(cost.wall_s + time.monotonic() - started[0], 1)
        cost.cpu_s = round(cost.cpu_s + _cpu_seconds() - started[1], 1)
        write_json(folder / _COST_FILE, cost)


def _cpu_seconds() -> float:
    """Of this process, and of every descendant that has been waited for."""
    return sum(os.times()[:4])
