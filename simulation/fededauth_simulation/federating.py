"""The processes of one start of a simulation: screening, and then training."""

import logging
import os
from pathlib import Path

from msgspec.structs import replace
from rich.progress import Progress

from fededauth_authenticator import report as screening_report
from fededauth_authenticator.findings import Finding
from fededauth_authenticator.ledger import count_screened, read_findings, read_suspect_golden
from fededauth_authenticator.review import read_dossiers
from fededauth_broker import mosquitto, server
from fededauth_broker.address import BrokerAddress
from fededauth_coordinator import history
from fededauth_coordinator.config import RoundSettings
from fededauth_protocol.certificates import CA_FILE
from fededauth_protocol.errors import InputError
from fededauth_protocol.files import write_atomically, write_config
from fededauth_protocol.identity import KEYS_FILE
from fededauth_protocol.messages import STATUS_FILE
from fededauth_protocol.names import digest_of
from fededauth_protocol.release import RECORD_FILE
from fededauth_simulation.comparison import ALONE_FILE, Comparison, typical_site
from fededauth_simulation.layout import RunFolder
from fededauth_simulation.placement import Network, Placement, ThisMachine
from fededauth_simulation.processes import Processes, Worker
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.sites import Site
from fededauth_simulation.summary import Cost
from fededauth_simulation.unscreened import grant_tags

log = logging.getLogger(__name__)

SCREENING_REPORT_FILE = "screening.html"
_PATIENCE = 1800.0


class Federating:
    def __init__(
        self, scenario: Scenario, run: RunFolder, sites: list[Site], progress: Progress
    ) -> None:
        self._scenario, self._run, self._sites, self._progress = scenario, run, sites, progress
        self._threads = int(os.environ.get("OMP_NUM_THREADS", min(os.process_cpu_count() or 1, 8)))
        self._processes = Processes(run.path / "logs", self._threads)
        self._agents: Placement = ThisMachine(run, self._processes, self._threads)
        self.release = history.release_folder(run.coordinator, scenario.roles.rounds.count)
        self.notes: list[str] = []
        self.broker = ""
        self.findings: dict[str, Finding] = {}

    def run(self, network: Network, cost: Cost) -> None:
        processes = self._processes
        if network.ray is not None:
            from fededauth_simulation.cluster import Cluster

            self._agents = Cluster(network.ray, self._run)
        try:
            with processes:
                broker = self._reach(network.broker) if network.broker else self._spawn(network)
                comparing = self._start_comparison()
                self._screen(broker)
                rounds = self._fit_rounds()
                if rounds and not (self.release / RECORD_FILE).exists():
                    self._train(broker, rounds, cost)
                if comparing:
                    processes.watch(lambda: comparing.finished, 1, _PATIENCE)
        finally:
            remote = self._agents.stop()
            cost.cpu_s += sum(result.cpu_s for result in remote)
            for result in filter(None, (*remote, *(one.result for one in processes.workers))):
                cost.bytes_up += result.bytes_up
                cost.bytes_down += result.bytes_down

    def _reach(self, broker: BrokerAddress) -> BrokerAddress:
        try:
            broker.connect(10).close()
        except OSError as error:
            raise InputError(f"Cannot reach the broker at {broker}: {error}") from error
        self._run.enrol(self._sites, self._scenario)
        self.broker = str(broker)
        return broker

    def _spawn(self, network: Network) -> BrokerAddress:
        """A broker that was once enrolled stays so."""
        state, host, port = self._run.broker, self._agents.host, mosquitto.free_port()
        config, tls = server.BrokerConfig(state=state, host=host, port=port), None
        if network.tls or network.ray or (state / KEYS_FILE).exists():
            mosquitto.require_mosquitto()
            url = f"mqtts://[{host}]:{port}" if ":" in host else f"mqtts://{host}:{port}"
            tls = BrokerAddress(url=url, ca_file=state / CA_FILE)
        elif mosquitto.find_mosquitto() is None:
            config = replace(config, program="amqtt")
            self._note("Mosquitto is not installed, so the slower embedded broker amqtt is used.")
        self._run.enrol(self._sites, self._scenario, tls)
        self.broker = config.program
        path = write_config(state / "broker.toml", config)
        worker = self._processes.start("broker", "broker", [path])
        mosquitto.wait_until_listening(worker.process, port, worker.log, host)
        return tls or BrokerAddress(url=f"mqtt://{host}:{port}")

    def _start_comparison(self) -> Worker | None:
        scenario, result = self._scenario, self._run.path / ALONE_FILE
        if (typical := typical_site(scenario, self._sites)) is None or result.exists():
            return None
        images, test = self._run.images(typical), scenario.data / "test"
        job = Comparison(images, test, result, scenario.subject, scenario.roles.training)
        config = write_config(result.with_suffix(".toml"), job)
        return self._processes.start("alone", "alone", [config], may_end=True)

    def _screen(self, broker: BrokerAddress) -> None:
        run, sites, states = self._run, self._sites, self._run.authenticators(self._scenario)
        if not self._scenario.screening:
            self._note("Screening was off: every site got a tag.")
            self.findings = grant_tags(run, sites)
            self._agents.start(sites, broker)
            return
        bar = self._progress.add_task("Screening sites", total=len(sites))
        workers = [self._start_authenticator(states[0], broker)]
        self._agents.start(sites, broker)
        if states[1:]:  # They take the first one's preparation from the cache.
            self._processes.watch((states[0] / STATUS_FILE).exists, 1, _PATIENCE)
            workers += [self._start_authenticator(state, broker) for state in states[1:]]

        def screened() -> int:
            self._agents.check()
            count = sum(map(count_screened, states))
            self._progress.update(bar, completed=count)
            return count + (count == len(sites) and self._agents.are_decided())

        self._processes.watch(screened, len(sites) + 1, _PATIENCE)
        for state, worker in zip(states, workers, strict=True):
            self._processes.stop(worker)  # Tags are checked offline, and its memory is wanted.
            run.pass_on_tag_list(state)
            self.findings |= read_findings(state)
        for note in dict.fromkeys(note for one in self.findings.values() for note in one.notes):
            self._note(note)
        dossiers = [dossier for state in states for dossier in read_dossiers(state)]
        page = screening_report.render_report(dossiers, read_suspect_golden(states[0]))
        write_atomically(run.path / SCREENING_REPORT_FILE, page.encode())

    def _start_authenticator(self, state: Path, broker: BrokerAddress) -> Worker:
        config = self._run.authenticator_config(state, self._scenario, broker)
        return self._processes.start(state.name, "authenticator", [config])

    def _fit_rounds(self) -> RoundSettings | None:
        """Wait for every tagged site, so that a seed always gives the same cohorts."""
        rounds = self._scenario.roles.rounds
        tagged = sum(finding.verdict == "verified" for finding in self.findings.values())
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

    def _train(self, broker: BrokerAddress, rounds: RoundSettings, cost: Cost) -> None:
        state = self._run.coordinator
        config = self._run.coordinator_config(self._scenario, broker, rounds, self._threads)
        coordinator = self._processes.start("coordinator", "coordinator", [config], may_end=True)
        bar = self._progress.add_task("Training rounds", total=rounds.count)

        def steps() -> int:
            self._agents.check()
            done = history.rounds_done(state)
            self._progress.update(bar, completed=done)
            left = (rounds.wait_for_sites or 0) - len(history.suspended_sites(state))
            if done < rounds.count and left < rounds.quorum_size:
                self._note(
                    f"Training stopped: suspensions left {left} sites, too few for a quorum."
                )
                return rounds.count + 1
            return done + coordinator.finished

        self._processes.watch(steps, rounds.count + 1, max(_PATIENCE, 3 * rounds.deadline_seconds))
        if result := coordinator.ended():
            cost.coordinator_cpu_s = round(cost.coordinator_cpu_s + result.cpu_s, 1)
            if result.error:
                self._note(result.error)

    def _note(self, text: str) -> None:
        log.warning(text)
        self.notes.append(text)
