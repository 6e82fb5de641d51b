import json
import shutil

import numpy as np
import pytest

from fededauth_simulation.attacks import poison
from fededauth_simulation.scenario import Attack
from fededauth_simulation.sites import write_folder
from parties import fededauth

NAMES = ["lab-a", "<i>lab [b]", "copycat", "tiny"]


@pytest.fixture(scope="module")
def folders(train, tmp_path_factory):
    parent = tmp_path_factory.mktemp("sites")
    honest, poisoned, copycat, tiny = folders = [parent / name for name in NAMES]
    write_folder(honest, train.pixels[:40], train.labels[:40])
    write_folder(
        poisoned,
        *poison(train.pixels[40:80], train.labels[40:80], Attack(), 0, np.random.default_rng(0)),
    )
    shutil.copytree(honest, copycat)
    write_folder(tiny, train.pixels[80:85], train.labels[80:85])
    (honest / "authentic/cut.png").write_bytes(b"\x89PNG")
    return folders


def test_verdicts_as_json_and_as_a_report(screen, corpus, folders, tmp_path):
    report = tmp_path / "report.html"
    result = fededauth(
        "screen", "--golden", corpus / "golden", *folders, "--json", "--report", report
    )
    sites = json.loads(result.stdout)["sites"]
    assert [site["site"] for site in sites] == NAMES
    assert [site["verdict"] for site in sites] == ["verified", "rejected", "review", "insufficient"]
    assert [bool(site["reasons"]) for site in sites] == [False, True, True, True]
    assert sites[0]["score"] < 1 < sites[1]["score"]
    assert sites[0]["skipped"][0]["file"] == "authentic/cut.png"
    assert "cut.png" in result.stderr
    page = report.read_text()
    assert "&lt;i&gt;lab [b]" in page
    assert "<i>" not in page
    assert page.count('alt="Embedding map"') == 2
    assert all(file in page for file in sites[1]["files"].values())


def test_the_published_score_is_selectable_and_configurable(screen, corpus, folders, tmp_path):
    (tmp_path / "screen.toml").write_text("[policy.suspicion]\nshift_weight = 10")
    options = ("--method", "published", "--config", tmp_path / "screen.toml", "--json")
    result = fededauth("screen", "--golden", corpus / "golden", *folders[:2], *options)
    honest, poisoned = json.loads(result.stdout)["sites"]
    assert (honest["verdict"], honest["p_values"]) == ("verified", {})
    assert "Its suspicion is" in poisoned["reasons"][0]
    figures = honest["published"]
    assert figures["suspicion"] == pytest.approx(10 * figures["mean_shift"], rel=0.05)


def test_the_table_shows_names_as_text(screen, corpus, folders):
    assert NAMES[1] in fededauth("screen", "--golden", corpus / "golden", folders[1]).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent does not exist"),
        (["--golden", "nowhere"], "nowhere does not exist"),
        (["--false-flag-rate", "0.002"], "needs at least 1000"),
        (["--false-flag-rate", "5"], "--false-flag-rate"),
    ],
)
def test_bad_input_is_named(corpus, folders, arguments, message):
    result = fededauth("screen", "--golden", corpus / "golden", folders[0], *arguments, expect=2)
    assert message in result.stderr
    assert result.stdout == ""
