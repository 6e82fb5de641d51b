"""Seconds and peak memory of each command and API function, at one size and at ten times that.

It works on the runs that `scale.py` leaves, and changes them. For 100 sites, a lot, a site's folder
and a set of embeddings have 120 photos. Linux only.
"""

import argparse
import os
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from cells import table
from fededauth.parties import OperatorConfig
from fededauth_agent.config import AgentConfig
from fededauth_broker.address import BrokerAddress
from fededauth_broker.mosquitto import free_port
from fededauth_protocol.certificates import CA_FILE, TLS_FILE
from fededauth_protocol.files import read_config, read_json, write_config
from fededauth_protocol.messages import STATUS_FILE
from fededauth_simulation.demo import generate_corpus
from fededauth_simulation.summary import Summary
from meters import Group, high_water
from our_rounds import FEDEDAUTH

PHOTOS_FOR_A_SITE = 1.2
DAEMONS = ("broker", "authenticator", "coordinator")
REFUSED = "  # refused"
COMMANDS = f"""
--help
data check photos/test
inspect photos/test --model RUN/release --trust RUN/trust.json --report lot.html --csv lot.csv
screen --golden RUN/../chips/golden photos/train --report screen.html
enrol request NEW
federation approve NEW.request.json
enrol install NEW.grant.json --images photos/train
doctor -c agent.toml
agent preview
status -c operator.toml
federation list
federation publish
federation influence SITE
authenticator review -c AUTHENTICATOR --report review.html
authenticator approve SITE --decision 0 --auditor A --reason B -c AUTHENTICATOR{REFUSED}
authenticator revoke NEW --auditor A --reason B -c AUTHENTICATOR
federation revoke NEW --reason B
coordinator conduct -c COORDINATOR
coordinator influence SITE -c COORDINATOR
coordinator reinstate SITE --by A --reason B -c COORDINATOR{REFUSED}
coordinator train -c COORDINATOR
agent images 0 -c AGENT
agent gain photos/test -c AGENT
release list -c AGENT
release adopt 4 -c AGENT
release compare photos/test -c AGENT
audit verify RUN
backup backup.zip -c COORDINATOR
restore backup.zip --state restored
federation rotate
"""
FUNCTIONS = {
    "inspect": "'photos/test', model='RUN/release', trust='RUN/trust.json')",
    "screen": "'RUN/../chips/golden', ['photos/train'])",
    "screen_embeddings": "embedded(800), {'lab': embedded(PHOTOS)})",
    "make_ticket": "'RUN/sites/SITE', 'round', bytes(30_000 * PHOTOS))",
    "tag_gate": "'RUN/coordinator', 'round')",
}
PREAMBLE = """import fededauth
def embedded(count):
    import numpy
    return numpy.random.default_rng(count).normal(size=(count, 384)), numpy.arange(count) % 2
fededauth."""

Cost = tuple[float, float]


def cost_of(command: list[str], folder: Path, expected: int = 0) -> Cost:
    environment = os.environ | {"FEDEDAUTH_PASSPHRASE": "correct horse battery"}
    with (folder / "output").open("w") as output:
        started, peak = time.monotonic(), 0.0
        child = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        while child.poll() is None:
            with suppress(IndexError):  # It has just ended.
                peak = high_water(child.pid)
            time.sleep(0.003)
    if child.returncode != expected:
        raise SystemExit(f"{shlex.join(command)}\n{(folder / 'output').read_text()}")
    return time.monotonic() - started, peak


def start_daemons(group: Group, run: Path) -> dict[str, Cost]:
    costs = {}
    for role in DAEMONS:
        (status := run / role / STATUS_FILE).unlink(missing_ok=True)
        started = time.monotonic()
        daemon = group.start(role, *FEDEDAUTH, role, "run", "--config", run / role / f"{role}.toml")
        group.wait(status.exists)
        costs[f"`{role} run`, until ready"] = time.monotonic() - started, high_water(daemon.pid)
    daemon = group.start("dashboard", *FEDEDAUTH, "dashboard", run, "--port", port := free_port())
    group.wait(lambda: group.processes["dashboard"].net_connections())
    started = time.monotonic()
    build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/").read()
    return costs | {"`dashboard`, a page": (time.monotonic() - started, high_water(daemon.pid))}


def measure(run: Path, folder: Path) -> dict[str, Cost]:
    sites = read_json(run / "summary.json", Summary).sites
    site, photos = next(one.id for one in sites if not one.kept_out), PHOTOS_FOR_A_SITE * len(sites)
    generate_corpus(folder / "photos", dict.fromkeys(("train", "test"), round(photos)), seed=1)
    agent, state = run / "sites" / site / "agent.toml", run / "operator"
    url = read_config(agent, AgentConfig).broker.url
    broker = BrokerAddress(url=url, ca_file=state / CA_FILE, certificate=state / TLS_FILE)
    write_config(folder / "operator.toml", OperatorConfig(state=state, broker=broker))
    words = {"RUN": run, "SITE": site, "NEW": f"new-{secrets.token_hex(4)}", "AGENT": agent}
    words |= {role.upper(): run / role / f"{role}.toml" for role in DAEMONS}

    def filled(text: str) -> str:
        for word, value in (words | {"PHOTOS": round(photos)}).items():
            text = text.replace(word, str(value))
        return text

    with Group(folder / "logs") as group:
        costs = start_daemons(group, run)
        for line in COMMANDS.strip().splitlines():
            command, refused = shlex.split(line, comments=True), line.endswith(REFUSED)
            name = re.match(r"\S+( [a-z]+(?!\S))?", line)[0]
            cost = cost_of([*FEDEDAUTH, *map(filled, command)], folder, 2 * refused)
            costs[f"`{name}`{', refused' * refused}"] = cost
    for name, call in FUNCTIONS.items():
        code = f"{PREAMBLE}{name}({filled(call)}"
        costs[f"`{name}()`"] = cost_of([sys.executable, "-c", code], folder)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, nargs=2, default=[100, 1000])
    parser.add_argument("--work", type=Path, default=Path("runs/scale"))
    options, columns = parser.parse_args(), []
    for sites in options.sites:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(measure(options.work.absolute() / str(sites) / "run", Path(folder)))
    rows: list[list[object]] = []
    for name in columns[0]:
        (small, little), (large, much) = (column[name] for column in columns)
        seconds = (f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}")
        rows.append([name, *seconds, f"{little:.0f}, {much:.0f}"])
    table(["Seconds at", *(f"{sites:,} sites" for sites in options.sites), "Ratio", "MB"], rows)


if __name__ == "__main__":
    main()
