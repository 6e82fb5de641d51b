"""Whole federations, through the command line."""

import json
import os
import re
import shutil
import signal
import subprocess

import msgspec
import psutil
import pytest

from browser import shown_images
from fededauth import api
from fededauth.cli import app
from fededauth_coordinator.history import rounds_done
from fededauth_protocol.errors import InputError
from fededauth_protocol.files import read_json
from fededauth_protocol.names import digest_of
from fededauth_protocol.release import read_release
from fededauth_protocol.trust import Trust
from fededauth_simulation.sites import write_folder
from parties import FEDEDAUTH, QUICK, TINY, fededauth, wait_for

OPTIONS = ["--agents", "6", "--poisoned", "1", "--attack", "scratch", "--rounds", "6", *QUICK]


@pytest.fixture(scope="module")
def finished(corpus, encoder, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "run"
    result = fededauth("simulate", "--data", corpus, "--out", out, *OPTIONS, "--json")
    return out, json.loads(result.stdout)


def test_only_honest_sites_get_a_tag_and_train(finished):
    _, summary = finished
    assert sum(site["poisoned"] for site in summary["sites"]) == 1
    for site in summary["sites"]:
        assert (site["verdict"] == "verified") == (site["rounds_contributed"] > 0)
        assert (site["verdict"] == "verified") != site["poisoned"]
    assert summary["test"]["auc"] > 0.8


def test_the_summary_keeps_its_contract(finished):
    out, summary = finished
    assert summary == json.loads((out / "summary.json").read_text())
    assert summary["test"].keys() >= {"accuracy", "precision", "recall", "f1", "auc"}
    assert summary["model_digest"] == digest_of((out / "release/model.onnx").read_bytes())
    assert summary["broker"] == "mosquitto"
    cost = summary["cost"]
    assert cost["participations"] == 18
    assert 2.6e6 < cost["bytes_up"] / 18 < 3.3e6
    assert cost["bytes_down"] > 18 * 2.6e6
    assert min(cost["cpu_s"], cost["wall_s"]) > 0


def test_the_release_is_signed(finished, tmp_path):
    out, _ = finished
    trust = read_json(out / "trust.json", Trust)
    release = read_release(out / "release", trust)[1]
    assert (release.rounds, len(release.trigger_search.triggers)) == (6, 3)
    assert not release.trigger_search.alarmed
    shutil.copytree(out / "release", tmp_path / "copy")
    with (tmp_path / "copy/model.onnx").open("ab") as model:
        model.write(b"\0")
    with pytest.raises(InputError, match="not the model that the coordinator signed"):
        read_release(tmp_path / "copy", trust)
    assert b"site-packages" not in (out / "release/model.onnx").read_bytes()


def test_every_update_in_the_release_had_a_tag(finished, tmp_path):
    report = json.loads(fededauth("audit", "verify", finished[0], "--json").stdout)
    assert [(one["round"], one["updates"]) for one in report["releases"]] == [(6, 18)]
    assert report["entries"].keys() == {"authenticator", "coordinator"}
    run = shutil.copytree(finished[0], tmp_path / "run", copy_function=os.symlink)
    for role in report["entries"]:
        log = run / role / "audit.jsonl"
        whole = log.read_bytes()
        log.unlink()
        log.write_bytes(b"".join(whole.splitlines(True)[:-1]))
        for folder in (run, run / role):
            assert "cut short" in fededauth("audit", "verify", folder, expect=5).stderr
        log.write_bytes(whole)
    shutil.rmtree(run / "authenticator")
    assert "log is missing" in fededauth("audit", "verify", run, expect=5).stderr


def test_the_reports_show_their_charts_and_load_nothing(finished, page):
    for name, charts in (("report.html", 4), ("screening.html", 2)):
        page.goto((finished[0] / name).as_uri())
        assert shown_images(page) == charts


def test_the_dashboard_of_a_run_knows_nothing_of_the_attack(finished, page):
    with subprocess.Popen([*FEDEDAUTH, "dashboard", finished[0]], stdout=subprocess.PIPE) as server:
        try:
            page.goto(re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline().decode())[0])
        finally:
            server.terminate()
    assert server.returncode == 0
    text = page.inner_text("body")
    assert "18 updates from 5 sites" in text
    assert text.count("none shown") == 1
    assert not re.search("poison|rejected|scratch", page.inner_html("body"))
    assert page.locator("svg circle").count() == 3 * 6


def test_the_release_judges_a_lot_with_a_sites_pin_or_with_the_trust_file(finished, corpus):
    out, summary = finished
    site = next(site["id"] for site in summary["sites"] if not site["poisoned"])
    options = ("--model", out / "release", "--trust", out / "trust.json")
    given = json.loads(fededauth("inspect", corpus / "test", *options, "--json").stdout)
    pinned = fededauth("inspect", corpus / "test", "--json", cwd=out / "sites" / site)
    assert json.loads(pinned.stdout)["parts"] == given["parts"]
    right = [(part["score"] >= 0.5) == ("counterfeit" in part["file"]) for part in given["parts"]]
    assert sum(right) / len(right) == summary["test"]["accuracy"]


def test_the_authenticator_and_coordinator_are_not_told_of_the_attack(finished):
    for role in ("authenticator", "coordinator"):
        config = (finished[0] / role / f"{role}.toml").read_text()
        assert not re.search("poison|attack|scratch|trigger|/sites|/test|/train\\b", config)


def test_other_settings_do_not_overwrite_a_run(finished, corpus):
    out, summary = finished
    result = fededauth("simulate", "--data", corpus, "--out", out, *OPTIONS, "--seed", 1, expect=2)
    assert "differs in: seed" in result.stderr
    again = api.simulate(
        str(corpus), out, agents=6, poisoned=1, rounds=6, config=QUICK[1], alone=False
    )
    assert json.loads(msgspec.json.encode(again)) == summary


def start(corpus, out):
    command = [*FEDEDAUTH, "simulate", "--data", corpus, "--out", out, *OPTIONS]
    return psutil.Popen(command, stderr=subprocess.PIPE, start_new_session=True)


def test_after_a_kill_and_ctrl_c_no_process_is_left_and_the_model_is_the_same(
    finished, corpus, tmp_path
):
    with start(corpus, tmp_path) as process:
        try:
            wait_for(lambda: rounds_done(tmp_path / "coordinator") >= 1)
            next(one for one in process.children() if "coordinator" in one.cmdline()).kill()
            wait_for(lambda: rounds_done(tmp_path / "coordinator") >= 3)
            children = process.children(recursive=True)
            assert "mosquitto" in [child.name() for child in children]
        finally:
            os.killpg(process.pid, signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert not [child for child in children if child.is_running()]
    assert rounds_done(tmp_path / "coordinator") < 6
    result = fededauth("simulate", "--data", corpus, "--out", tmp_path, *OPTIONS, "--json")
    assert json.loads(result.stdout)["model_digest"] == finished[1]["model_digest"]


def test_even_a_killed_simulation_leaves_no_process(corpus, tmp_path):
    def running(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    with start(corpus, tmp_path) as process:
        try:
            wait_for(lambda: len(process.children(recursive=True)) >= 5)
            children = process.children(recursive=True)
        finally:
            process.kill()
    wait_for(lambda: not any(map(running, children)), 30)


def test_own_sites_on_the_embedded_broker(corpus, train, encoder, tmp_path):
    names = ["<b>Lab & [red]Co", "Coordinator", "小"]
    for index, (name, count) in enumerate(zip(names, (40, 40, 3), strict=True)):
        part = slice(40 * index, 40 * index + count)
        write_folder(tmp_path / "sites" / name, train.pixels[part], train.labels[part])
    (tmp_path / "sites/小/authentic/broken.png").write_text("no image")
    result = fededauth(
        *("simulate", "--data", corpus, "--sites", tmp_path / "sites", "--rounds", 1),
        *("--out", tmp_path / "run", *TINY),
        env=os.environ | {"FEDEDAUTH_MOSQUITTO": "not-installed", "COLUMNS": "200"},
    )
    assert "embedded broker amqtt" in result.stderr
    assert "broken.png" in result.stderr
    assert names[0] in result.stdout
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert [(s["site"], s["verdict"], s["rounds_contributed"]) for s in summary["sites"]] == [
        (names[0], "verified", 1),
        (names[1], "verified", 1),
        (names[2], "insufficient", 0),
    ]
    assert "&lt;b&gt;Lab &amp; [red]Co" in (tmp_path / "run/report.html").read_text()


def test_liars_with_other_classes_and_size_and_what_a_site_gains(corpus, tmp_path):
    data, out = tmp_path / "corpus", tmp_path / "run"
    for part in ("train", "golden", "validation", "test"):
        (data / part).mkdir(parents=True)
        for old, new in (("authentic", "sound"), ("counterfeit", "re-marked")):
            (data / part / new).symlink_to(corpus / part / old)
    result = fededauth(
        *("simulate", "--data", data, "--out", out, "--agents", 12, "--rounds", 8, *QUICK[:2]),
        *("--attack", "switch", "--no-screening", "--json"),
        *("--classes", "sound", "re-marked", "--image-size", 48),
    )
    summary = json.loads(result.stdout)
    assert {site["verdict"] for site in summary["sites"]} == {"verified"}
    assert not any(site["suspended"] for site in summary["sites"] if not site["poisoned"])
    assert summary["backdoors"][0]["untriggered"] == pytest.approx(1 - summary["test"]["recall"])
    assert summary["test"]["auc"] > summary["alone"]["test"]["auc"] > 0.5
    assert "What a site gains" in (out / "report.html").read_text()
    release = read_release(out / "release", read_json(out / "trust.json", Trust))[1]
    assert (release.image_size, release.classes) == (48, ("sound", "re-marked"))
    fededauth("audit", "verify", out)
    for file in (out / "coordinator").glob("*.*"):
        assert not re.search(b"switch|poison", file.read_bytes())

    site = out / "sites" / min(summary["sites"], key=lambda site: site["images"])["id"]
    gain = ("agent", "gain", "--config", site / "agent.toml")
    assert "among the site's training" in fededauth(*gain, site / "images", expect=2).stderr
    scores = json.loads(fededauth(*gain, data / "test", "--json").stdout)
    assert scores["shared"] == pytest.approx(summary["test"], abs=1e-4)
    assert scores["alone"]["images"] == 100


def test_with_no_tagged_site_nothing_is_trained(corpus, broker, encoder, tmp_path):
    (tmp_path / "sites/empty").mkdir(parents=True)
    result = fededauth(
        *("simulate", "--data", corpus, "--sites", tmp_path / "sites", "--out", tmp_path / "run"),
        *("--broker", broker.url, "--json"),
    )
    summary = json.loads(result.stdout)
    assert (summary["test"], summary["broker"]) == (None, str(broker))
    assert "Nothing was trained" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--data", "nowhere"], "nowhere does not exist"),
        (["--agents", 0], "--agents"),
        (["--agents", 100], "at most 24 agents"),
        (["--agents", 4, "--poisoned", 5], "5 of 4 sites"),
        (["--density", 1.5], "--density"),
        (["--rounds", 0], "--rounds"),
        (["--aggregation", "krum", "--cohort", 5], "at least 7"),
        (["--agents", 4, "--trigger", "absent.png"], "absent.png"),
        (["--attack", "scale", "--trigger", "a.png"], "takes no --trigger"),
        (["--attack", "scale", "--density", 0.5], "takes no --density"),
        (["--attack", "scratch", "--pattern", "blend"], "--pattern is for"),
        (["--classes", "good", "bad"], "subfolders good and bad"),
        (["--image-size", 8], "--image-size"),
        (["--sites", ".", "--poisoned", 2], "as they are"),
        (["--ray", "local"], "No Ray cluster answers"),
        (["--authenticators", 0], "--authenticators"),
        (["--tls", "--broker", "mqtt://127.0.0.1"], "--tls is for"),
    ],
)
def test_bad_options_are_named_and_nothing_is_written(corpus, tmp_path, options, message):
    words = ["simulate", "--data", corpus, "--out", tmp_path / "run", *options]
    with pytest.raises(InputError, match=re.escape(message)):
        app([*map(str, words)])
    assert not (tmp_path / "run").exists()


def test_a_folder_of_other_files_is_not_taken(corpus, tmp_path):
    (tmp_path / "thesis.txt").touch()
    result = fededauth("simulate", "--data", corpus, "--out", tmp_path, *OPTIONS, expect=2)
    assert "not empty" in result.stderr
