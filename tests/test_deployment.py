"""Follows docs/deployment.md: its own commands, a process for each party, and mutual TLS."""

import json
import os
import re
import shlex
import subprocess
from contextlib import ExitStack
from urllib.request import ProxyHandler, build_opener

import psutil

from fededauth_agent.ledger import pinned_encoder
from fededauth_broker.mosquitto import free_port
from fededauth_coordinator.history import rounds_by_site
from fededauth_protocol.party import Party
from fededauth_protocol.release import read_release
from fededauth_protocol.tensors import unpack
from fededauth_simulation.sites import write_folder
from parties import FEDEDAUTH, ROOT, fededauth, wait_for

QUICK_TRAINING = """
[rounds]\ncount = 2\ncohort = 2
[training]\ninput_size = 32
[defences]\nunlearning_cycles = 0
[release]\nmin_accuracy = 0
[dashboard]\nport = 0
"""


def commands_of(page):
    text = (ROOT / "docs" / page).read_text().replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(r"^fededauth (.*)", text, re.M)]


def test_the_guide_sets_up_a_federation(tmp_path, corpus, train, encoder):
    url, daemons, printed = f"mqtts://localhost:{free_port()}", {}, {}
    for name in ("golden", "validation"):
        (tmp_path / name).symlink_to(corpus / name)
    for lab, part in (("lab-a", slice(40)), ("lab-b", slice(40, 80))):
        write_folder(tmp_path / f"{lab}-photos", train.pixels[part], train.labels[part])
    environment = os.environ | {"FEDEDAUTH_PASSPHRASE": "correct horse battery"}

    def run(*words, **options):
        return fededauth(*words, cwd=tmp_path, env=environment, **options).stdout

    def status(config):
        return json.loads(run("status", "-c", config, "--json"))["parties"]

    def follow(words, stack):
        words = [url if word.startswith("mqtts://") else word for word in words]
        if words[1:2] != ["run"]:
            printed[" ".join(words[:2])] = run(*words)
            return
        name = words[-1].removesuffix(".toml") if "--config" in words else words[0]
        with (tmp_path / f"{name}.toml").open("a") as config:
            config.write('[monitoring]\nlog_format = "json"\n')
            if name == "coordinator":
                config.write(QUICK_TRAINING)
        log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
        daemons[name] = subprocess.Popen([*FEDEDAUTH, *words], cwd=tmp_path, stderr=log)
        stack.callback(daemons[name].wait, 30)
        stack.callback(daemons[name].terminate)
        wait_for((tmp_path / {"agent": "lab-a"}.get(name, name) / "status.json").exists)

    with ExitStack() as stack:
        for words in commands_of("deployment.md"):
            follow(words, stack)
        run("enrol", "request", "lab-b")
        run("federation", "approve", "lab-b.request.json")
        install = ("enrol", "install", "lab-b.grant.json", "--images", "lab-b-photos")
        assert "another party's" in fededauth(*install, cwd=tmp_path, expect=2).stderr
        run(*install, "--config", "lab-b.toml", "--expect", "0" * 20, expect=2)
        trust = Party(tmp_path / "lab-a").trust
        run(
            *install, "--config", "lab-b.toml", "--expect", trust.authenticators[0].fingerprint[:30]
        )
        assert "never joined" in status("operator.toml")[2]["missing"]["lab-b"]
        (checked,) = json.loads(run("doctor", "-c", "lab-b.toml", "--json"))["parties"]
        assert {check["result"] for check in checked["checks"]} == {"ok"}
        assert {"dns", "tls", "clock", "acl", "packet size", "disk", "data"} < {
            check["name"] for check in checked["checks"]
        }
        assert "Never: a photo" in run("agent", "preview", "-c", "lab-b.toml", "--out", "sent")
        assert pinned_encoder(tmp_path / "lab-b") == encoder.digest
        assert status("authenticator.toml")[0]["missing"]["lab-b"] == "it has sent nothing"
        run("agent", "run", "--config", "lab-b.toml", "--until", "release", seconds=120)
        (stored,) = (
            b for b in (tmp_path / "lab-b/blobs").iterdir() if b"embeddings" in b.read_bytes()[:99]
        )
        assert stored.read_bytes() == (tmp_path / "sent").read_bytes()
        assert unpack(stored.read_bytes()).keys() == {"embeddings", "labels"}
        assert rounds_by_site(tmp_path / "coordinator") == {"lab-a": 2, "lab-b": 2}
        _, release, model = read_release(tmp_path / "coordinator/releases/round-000002", trust)
        assert (tmp_path / "lab-b/cache" / release.model[7:]).read_bytes() == model
        wait_for(lambda: [*(tmp_path / "lab-a").glob("releases/*/release.json")])

        address = re.search(r"http://127\S+/", (tmp_path / "coordinator.log").read_text())[0]
        assert b"4 updates from 2 sites" in build_opener(ProxyHandler({})).open(address).read()
        assert json.loads(run("inspect", "lab-b-photos", "--json"))["model"]["round"] == 2

        for words in commands_of("operations.md"):
            follow(words, stack)
        assert "round 2" in printed["federation influence"]
        assert "each of its 4 updates, from 2 sites, had a valid tag" in printed["audit verify"]
        assert "revoked: Left the consortium" in run("federation", "list")
        # The site has new keys and so has the operator, and it has followed without a restart.
        wait_for(lambda: "is withdrawn" in (tmp_path / "agent.log").read_text())
        wait_for(lambda: "lab-a" not in status("coordinator.toml")[0]["missing"])
        assert status("coordinator.toml")[0]["missing"] == {
            "lab-b": "the operator has revoked the site"
        }
        (mosquitto,) = psutil.Process(daemons["broker"].pid).children()
        assert {one.laddr.ip for one in mosquitto.net_connections()} == {"127.0.0.1"}

    assert {name: process.returncode for name, process in daemons.items()} == dict.fromkeys(
        ("broker", "authenticator", "coordinator", "agent"), 0
    )
    assert not mosquitto.is_running()
    assert not status("agent.toml")[0]["running"]
    for name in daemons:
        for line in (tmp_path / f"{name}.log").read_text().splitlines():
            assert "Traceback" not in json.loads(line)["message"]
