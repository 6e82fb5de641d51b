"""Follows docs/deployment.md: its commands, its config files, and a process for each role."""

import re
import shlex
import subprocess
from contextlib import ExitStack

import psutil

from fededauth_broker.server import free_port
from fededauth_coordinator.ledger import rounds_by_site
from fededauth_protocol.federation import Trust
from fededauth_protocol.files import read_json
from fededauth_protocol.release import read_release
from fededauth_simulation.sites import write_folder
from parties import FEDEDAUTH, QUICK, ROOT, fededauth

GUIDE = (ROOT / "docs/deployment.md").read_text()


def test_the_roles_run_as_separate_processes(tmp_path, corpus, train, encoder):
    port = str(free_port())
    for name, text in re.findall(r"```toml\n# (\S+)\n(.*?)```", GUIDE, re.DOTALL):
        (tmp_path / name).write_text(text.replace("1883", port).replace("= 64", "= 3"))
    with (tmp_path / "coordinator.toml").open("a") as config:
        config.write(QUICK[1].read_text())
    (tmp_path / "lab-b.toml").write_text((tmp_path / "lab-a.toml").read_text().replace("-a", "-b"))
    for name in ("golden", "validation"):
        (tmp_path / name).symlink_to(corpus / name)
    for lab, part in (("lab-a", slice(40)), ("lab-b", slice(40, 80))):
        write_folder(tmp_path / f"{lab}-photos", train.pixels[part], train.labels[part])

    daemons = {}
    with ExitStack() as stack:
        for line in re.findall(r"^fededauth (.*)", GUIDE, re.MULTILINE):
            words = shlex.split(line, comments=True)
            if words[1] != "run":
                fededauth(*words, cwd=tmp_path)
                continue
            name = words[-1].removesuffix(".toml")
            until = ["--until", "release"] if name == "lab-b" else []
            log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
            daemons[name] = subprocess.Popen([*FEDEDAUTH, *words, *until], cwd=tmp_path, stderr=log)
            stack.callback(daemons[name].wait, 30)
            stack.callback(daemons[name].terminate)
        assert daemons["coordinator"].wait(300) == 0
        assert daemons["lab-b"].wait(30) == 0
        (mosquitto,) = psutil.Process(daemons["broker"].pid).children()
        assert {one.laddr.ip for one in mosquitto.net_connections()} == {"127.0.0.1"}

    assert {name: process.returncode for name, process in daemons.items()} == dict.fromkeys(
        ("broker", "authenticator", "coordinator", "lab-a", "lab-b"), 0
    )
    assert not mosquitto.is_running()
    assert rounds_by_site(tmp_path / "coordinator") == {"lab-a": 3, "lab-b": 3}
    trust = read_json(tmp_path / "operator/trust.json", Trust)
    _, release, model = read_release(tmp_path / "coordinator/releases/round-000003", trust)
    assert (tmp_path / "lab-a/cache" / release.model.removeprefix("sha256:")).read_bytes() == model
    assert not [log.name for log in tmp_path.glob("*.log") if "Traceback" in log.read_text()]
