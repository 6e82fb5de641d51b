"""The functions for other pipelines and frameworks."""

import inspect
import runpy
import subprocess
import sys
from contextlib import closing

import msgspec
import numpy as np
import pytest

import fededauth
from fededauth_agent.ledger import Ledger
from fededauth_protocol.enrolment import make_request
from fededauth_protocol.messages import Decision
from fededauth_protocol.signed import sign
from fededauth_protocol.tags import Ticket, Voucher
from fededauth_simulation.attacks import poison
from fededauth_simulation.scenario import Attack
from fededauth_simulation.sites import write_folder
from parties import ROOT, SOME_DIGEST


@pytest.fixture
def sites(train, tmp_path):
    write_folder(tmp_path / "honest", train.pixels[:40], train.labels[:40])
    attack, random = Attack(name="scratch", opacity=1), np.random.default_rng(0)
    write_folder(
        tmp_path / "poisoned", *poison(train.pixels[40:80], train.labels[40:80], attack, 0, random)
    )
    return [tmp_path / "honest", tmp_path / "poisoned"]


def test_screen(corpus, screen, sites):
    findings = fededauth.screen(str(corpus / "golden"), sites)
    assert [(one.site, one.verdict) for one in findings] == [
        ("honest", "verified"),
        ("poisoned", "rejected"),
    ]


def test_the_example_screens_another_pipelines_embeddings(corpus, sites, pretrained, capsys):
    """The example calls timm itself, so `pretrained` must have capped the hub's timeouts."""
    runpy.run_path(ROOT / "examples/screen_embeddings.py")["main"](corpus / "golden", *sites)
    assert capsys.readouterr().out.startswith("honest: verified\npoisoned: rejected\n")


def test_odd_embeddings_get_a_verdict_or_a_message():
    vectors, labels = np.random.default_rng(0).normal(size=(240, 16)), np.arange(240) % 2
    golden, site = (vectors[:200], labels[:200]), (vectors[200:].tolist(), labels[200:] == 1)
    sites = {"fine": site, "few": (vectors[:3], [0, 1, 0]), "nan": (vectors * np.nan, labels)}
    verdicts = [one.verdict for one in fededauth.screen_embeddings(golden, sites)]
    assert verdicts == ["verified", "insufficient", "rejected"]
    for wrong, message in (
        ((vectors[:, :8], labels), "8 numbers an image, and needs 16"),
        ((vectors, labels + 1), "a 0 or 1 for each"),
        ((vectors, ["fake"] * 240), "arrays of numbers"),
    ):
        with pytest.raises(fededauth.InputError, match=message):
            fededauth.screen_embeddings(golden, {"lab": wrong})
    with pytest.raises(fededauth.InputError, match="needs 200"):
        fededauth.screen_embeddings(site, {})


def test_the_gate_follows_a_change_of_keys_that_came_with_a_list(federation):
    folder, old = federation.folder / "coordinator", federation.tag("lab-a")
    founding = (folder / "trust.json").read_bytes()
    request = make_request(federation.folder / "authenticator", "authenticator", rotate=True)
    with federation.register() as register:
        register.admit(request.identity, request.verify().handover)
    federation.keys["authenticator"] = federation.party("authenticator").keys
    federation.list_tags()
    (folder / "trust.json").write_bytes(founding)

    def admit(tag):
        voucher = sign(federation.keys["lab-a"], Voucher(tag=tag, context="1", payload=SOME_DIGEST))
        return fededauth.tag_gate(folder, "1").admit(
            msgspec.json.encode(Ticket("lab-a", voucher)), b""
        )

    assert admit(federation.tag("lab-a")).site == "lab-a"
    with pytest.raises(fededauth.PeerError, match="forged"):
        admit(old)


def test_a_ticket_admits_one_update_of_a_tagged_site_to_one_round(federation):
    def ticket(site, tag):
        with closing(Ledger(federation.folder / site)) as ledger:
            ledger.add_decision(Decision(verified=True, document=tag))
        return fededauth.make_ticket(federation.folder / site, "round 1", b"update")

    def refused(shown, reason, context="round 1", payload=b"update"):
        with pytest.raises(fededauth.PeerError, match=reason):
            fededauth.tag_gate(folder, context).admit(shown, payload)

    folder = federation.folder / "coordinator"
    with pytest.raises(fededauth.InputError, match="has no tag"):
        fededauth.make_ticket(federation.folder / "lab-a", "round 1", b"")
    federation.list_tags()
    good, gate = ticket("lab-a", federation.tag("lab-a")), fededauth.tag_gate(folder, "round 1")
    assert gate.admit(good, b"update").class_counts == (20, 20)
    with pytest.raises(fededauth.PeerError, match="replayed"):
        gate.admit(good, b"update")
    refused(good, "another round", context="round 2")
    refused(good, "another round or update", payload=b"poison")
    refused(good.replace(b'"lab-a"', b'"lab-b"', 1), "not signed by lab-b")
    refused(ticket("lab-b", federation.tag("lab-a")), "another site's tag")
    refused(ticket("lab-b", federation.tag("lab-b", signer="coordinator")), "forged")
    refused(ticket("lab-b", federation.tag("lab-b", expires=1)), "expired")
    refused(b"\xff{", "not a ticket")
    federation.list_tags({"lab-a": 5})
    refused(good, "revoked")
    federation.list_tags(seconds=-1)
    with pytest.raises(fededauth.InputError, match="went stale"):
        fededauth.tag_gate(folder, "round 1")


@pytest.mark.parametrize(
    ("module", "heavy"),
    [("fededauth.cli", {"numpy", "PIL"}), ("fededauth_agent.daemon", {"onnxruntime", "torch"})],
)
def test_what_must_be_light_loads_nothing_heavy(module, heavy):
    code = f"import {module}, sys; print({heavy} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_function_shows_its_signature():
    for _, function in inspect.getmembers(fededauth, inspect.isfunction):
        assert " -> " in str(inspect.signature(function))
