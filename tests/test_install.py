"""Installs as users do, into new environments outside the checkout."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from fededauth_authenticator.config import AuthenticatorConfig
from fededauth_authenticator.daemon import Authenticator
from fededauth_simulation.sites import write_folder
from parties import ROOT, fededauth, play

# With seed 7 its golden set is that of the other tests, whose screen is already prepared.
SMALL_DEMO = """
from fededauth.cli import main, simulation
from fededauth_simulation import demo

demo.OTHER_IMAGES.update(golden=400, validation=40, test=100)
run = simulation._run
simulation._run = lambda scenario, population, attack, roles, *rest, **_: run(
    scenario | {"alone": False}, population, attack, roles | {"defences": {"enabled": False}}, *rest
)
main()
"""


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed."""
    folder = tmp_path_factory.mktemp("repository")
    for file in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / file).exists():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / file, folder / file)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for arguments in (("init",), ("add", "."), (*author, "commit", "-m", "Test")):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, repository)
    return next(folder.glob("*.whl"))


def install(folder, *arguments):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", *arguments)
    return [folder / "bin/fededauth"], next(folder.glob("lib/*/site-packages"))


@pytest.fixture(scope="module")
def base(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    program, packages = install(folder, wheel)
    return program, packages, int(run("du", "-sk", folder).split()[0]) * 1024


def test_the_base_install_inspects_a_lot(base, released, corpus, tmp_path):
    outputs = ("--report", tmp_path / "a.html", "--csv", tmp_path / "a.csv", "--json")
    lot = corpus / "validation/counterfeit"
    result = fededauth("inspect", lot, *released.options, *outputs, program=base[0])
    assert json.loads(result.stdout)["verdict"] == "suspect"
    assert "Heat map" in (tmp_path / "a.html").read_text()


def test_the_base_install_is_light_and_its_tag_admits_it_to_flower(
    base, tmp_path, federation, broker, corpus, train, encoder
):
    program, packages, size = base
    assert not [*packages.glob("torch*")]
    assert size < 300e6
    assert 'pip install ".[all]"' in fededauth("demo", program=program, expect=3).stderr

    write_folder(tmp_path / "photos", train.pixels[:40], train.labels[:40])
    (tmp_path / "agent.toml").write_text(
        f'state = "federation/lab-a"\nimages = "photos"\n[broker]\nurl = "{broker.url}"'
    )
    config = AuthenticatorConfig(
        **federation.paths("authenticator", broker), golden=corpus / "golden"
    )
    agent = asyncio.to_thread(fededauth, "agent", "run", program=program, cwd=tmp_path, expect=3)
    log = play(agent, Authenticator(config)).stderr
    assert "lab-a has a tag for 40 images" in log
    assert 'pip install ".[train]"' in log

    # Flower pins older libraries than we develop with, so it goes into this environment.
    run(program[0].with_name("pip"), "install", "--no-compile", "flwr~=1.47")
    run(program[0].with_name("pip"), "check")
    script = (ROOT / "tests/flower_round.py", federation.folder)
    environment = os.environ | {"PYTHONPATH": str(ROOT / "examples"), "FLWR_TELEMETRY_ENABLED": "0"}
    assert json.loads(run(program[0].with_name("python"), *script, env=environment)) == [2, 2]


def test_a_git_url_installs_the_same_files_as_the_wheel(wheel, repository, tmp_path):
    program, packages = install(tmp_path / "venv", "--no-deps", f"git+{repository.as_uri()}")
    assert program[0].exists()
    with zipfile.ZipFile(wheel) as built:
        names = [name for name in built.namelist() if ".dist-info" not in name]
        assert len(names) > 100
        assert all((packages / name).read_bytes() == built.read(name) for name in names)


def test_the_demo_runs_outside_the_checkout(wheel, tmp_path, encoder):
    program, packages = install(tmp_path / "venv", "--no-deps", wheel)
    # The gigabytes of dependencies are borrowed. The checkout's own .pth file is not followed.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    code = "import fededauth_simulation as package; print(package.__file__)"
    origin = run(tmp_path / "venv/bin/python", "-c", code, cwd=tmp_path)
    assert Path(origin).is_relative_to(packages)
    assert "demo" in fededauth("--help", program=program).stdout
    options = ("--agents", 3, "--rounds", 1, "--seed", 7, "--json")
    small = [tmp_path / "venv/bin/python", "-c", SMALL_DEMO]
    result = fededauth("demo", *options, program=small, cwd=tmp_path)
    assert "generated" in result.stderr
    assert "<strong>generated</strong>" in (tmp_path / "runs/demo/report.html").read_text()
    verdicts = [(site["poisoned"], site["verdict"]) for site in json.loads(result.stdout)["sites"]]
    assert sorted(verdicts) == [(False, "verified"), (False, "verified"), (True, "rejected")]
