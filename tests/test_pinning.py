"""A site's verdicts change only when it adopts a release."""

import json
import shutil
from contextlib import closing

import pytest
from onnx import load_from_string, numpy_helper

import fededauth as api
from fededauth_agent.ledger import Ledger
from fededauth_protocol.names import digest_of
from fededauth_protocol.release import write_release
from fededauth_protocol.state import BlobStore
from parties import fededauth


@pytest.fixture
def site(released, corpus, tmp_path):
    shutil.copytree(released.federation.folder / "lab-a", tmp_path / "state")
    config = f'state = "state"\nimages = "{corpus}/validation"\n[broker]\nurl = "mqtt://127.0.0.1"'
    (tmp_path / "agent.toml").write_text(config)
    return tmp_path


def deliver(site, released, model, rounds):
    with closing(Ledger(site / "state")) as ledger:
        digest = BlobStore(site / "state/cache").put(model)
        ledger.add_release(released.signed(model, rounds=rounds, created=rounds), digest)


def passing_everything(model):
    graph = load_from_string(model)
    last = next(node for node in graph.graph.node if node.op_type == "Gemm")
    (bias,) = (one for one in graph.graph.initializer if one.name == last.input[2])
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) - 1000, bias.name))
    return graph.SerializeToString()


def test_pin_compare_adopt_and_withdraw(site, released, corpus):
    def run(*words, **options):
        return fededauth("release", *words, cwd=site, **options)

    def judge():
        result = api.inspect(corpus / "validation/counterfeit", config=site / "agent.toml")
        return result.model.round, result.verdict

    with pytest.raises(api.InputError, match="no release yet"):
        judge()
    deliver(site, released, released.model, 5)
    assert judge() == (5, "suspect")
    deliver(site, released, bad := passing_everything(released.model), 9)
    BlobStore(site / "state/cache").keep_only([digest_of(bad)])
    assert judge() == (5, "suspect")

    found = json.loads(run("compare", corpus / "validation", "--json").stdout)
    assert (found["outcome"], found["trained_on"]) == ("worse", 40)
    assert found["candidate"]["rates"]["counterfeits_flagged"]["count"] == 0
    assert len(found["spoilt"]) == found["pinned"]["rates"]["counterfeits_flagged"]["count"]
    run("adopt", "--by", "QA lead")
    assert judge() == (9, "no-indication")

    with closing(Ledger(site / "state")) as ledger:
        ledger.withdraw([digest_of(bad)])
    with pytest.raises(api.InputError, match="withdrawn the release of round 9"):
        judge()
    assert "pinned, WITHDRAWN" in run("list").stdout
    assert "withdrawn" in run("adopt", 9, expect=2).stderr
    run("adopt", released.record.model[7:19])
    assert judge() == (5, "suspect")
    pins = json.loads(run("list", "--json").stdout)["pins"]
    assert [(pin["round"], pin["by"]) for pin in pins[:2]] == [(5, "first use"), (9, "QA lead")]
    with closing(Ledger(site / "state")) as ledger:
        ledger.withdraw([released.record.model])
    assert "only withdrawn releases" in run("adopt", expect=2).stderr


def test_a_release_can_come_as_a_folder_and_its_copy_is_checked(site, released, corpus):
    fededauth("release", "adopt", released.folder, cwd=site)
    (copy,) = (site / "state/pinned").iterdir()
    other = passing_everything(released.model)
    write_release(copy, released.signed(other), other)
    with pytest.raises(api.InputError, match="not the release that was pinned"):
        api.inspect(corpus / "test", config=site / "agent.toml")
