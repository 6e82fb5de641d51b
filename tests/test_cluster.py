"""Agents on a Ray cluster of two nodes, on loopback."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from fededauth_broker.mosquitto import free_port
from fededauth_protocol.errors import SetupError
from fededauth_simulation.cluster import Plan, plan
from parties import TINY, fededauth, wait_for

# Without the second, Ray puts the machine's outer address in place of 127.0.0.1.
PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture
def cluster(monkeypatch):
    """Each node claims one GPU. Ray does not look for it, and torch falls back to the CPU."""
    for name, value in PRIVATE.items():
        monkeypatch.setenv(name, value)
    port = free_port()
    start = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
    start += ["--node-ip-address=127.0.0.1", "--num-cpus=1", "--num-gpus=1"]
    start += ["--object-store-memory=200000000"]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # Short, for sockets.
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"]
        for name, options in (("head", head), ("other", [f"--address=127.0.0.1:{port}"])):
            log, environment = folder / f"{name}.log", os.environ | {"PYTHONUNBUFFERED": "1"}
            output = stack.enter_context(log.open("w"))
            node = subprocess.Popen(
                [*start, *options], stdout=output, stderr=output, env=environment
            )
            stack.callback(node.wait, 60)
            stack.callback(node.terminate)
            wait_for(lambda log=log: "Ray runtime started" in log.read_text(), 90)
        yield f"127.0.0.1:{port}"


def test_agents_run_on_both_nodes_with_mutual_tls_and_two_authenticators(
    cluster, corpus, encoder, tmp_path
):
    result = fededauth(
        *("simulate", "--data", corpus, "--out", tmp_path, "--agents", 4, "--poisoned", 1),
        *("--rounds", 1, *TINY, "--authenticators", 2, "--ray", cluster, "--json"),
    )
    assert result.stderr.count("2 agents run on") == result.stderr.count(", GPU 0") == 2
    summary = json.loads(result.stdout)
    assert [site["rounds_contributed"] for site in summary["sites"]] == [
        not site["poisoned"] for site in summary["sites"]
    ]
    assert summary["cost"]["bytes_up"] > 3 * 2.6e6
    assert "require_certificate true" in (tmp_path / "broker/mosquitto.conf").read_text()
    for role in ("authenticator", "authenticator-2"):
        assert "Decided" in (tmp_path / role / "audit.jsonl").read_text()
    report = json.loads(fededauth("audit", "verify", tmp_path, "--json").stdout)
    assert report["entries"].keys() == {"authenticator", "authenticator-2", "coordinator"}
    site = tmp_path / "sites" / next(one["id"] for one in summary["sites"] if not one["poisoned"])
    inspected = json.loads(fededauth("inspect", corpus / "validation", "--json", cwd=site).stdout)
    assert inspected["model"]["round"] == 1


@pytest.mark.parametrize("address", ["local", "127.0.0.1:{port}"])
def test_no_cluster_is_named_at_once_and_none_is_started(corpus, tmp_path, address):
    options = ("--agents", 4, "--ray", address.format(port=free_port()))
    result = fededauth("simulate", "--data", corpus, "--out", tmp_path, *options, expect=2)
    assert "No Ray cluster answers" in result.stderr


@pytest.mark.parametrize(
    ("nodes", "free", "expected"),
    [
        ([{"CPU": 1}, {"CPU": 1}], {"CPU": 2}, Plan(2, 1, 0)),
        ([{}, {"CPU": 6}, {"CPU": 6}], {"CPU": 12}, Plan(2, 4, 0)),
        ([{"CPU": 64}], {"CPU": 3}, Plan(1, 3, 0)),
        ([{"CPU": 64}, {"CPU": 8, "GPU": 4}], {"CPU": 72, "GPU": 3}, Plan(3, 2, 1)),
    ],
)
def test_the_plan_fits_what_is_free(nodes, free, expected):
    assert plan(nodes, free) == expected


def test_a_full_cluster_is_refused():
    with pytest.raises(SetupError, match="no free CPU or GPU"):
        plan([{"CPU": 8}], {})
