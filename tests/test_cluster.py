"""Agents on a Ray cluster of two nodes, on loopback."""

import json
import subprocess
import sys
import tempfile
from secrets import token_hex

import pytest

from fededauth_protocol.errors import SetupError
from fededauth_simulation.cluster import Plan, plan
from parties import TINY, fededauth

# Without the second, Ray puts the machine's outer address in place of 127.0.0.1.
PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Each node claims one GPU. Ray does not look for it, and torch falls back to the CPU.
TWO_NODES = """
import sys
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 2e8, "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=node)
cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def cluster(monkeypatch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as folder:  # A short path, for its sockets.
        own = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token_hex(), "RAY_TMPDIR": folder}
        for name, value in (PRIVATE | own).items():
            monkeypatch.setenv(name, value)
        with subprocess.Popen([sys.executable, "-c", TWO_NODES], **pipes) as nodes:
            address = nodes.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address
            nodes.communicate()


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
