from pathlib import Path

import pytest

from fededauth_agent.config import AgentConfig
from fededauth_protocol.errors import InputError
from fededauth_protocol.files import read_config
from parties import fededauth

AGENT = 'state = "state"\nimages = "/photos"\n[broker]\nurl = "mqtts://a.example"\n'


@pytest.mark.parametrize("saved", [AGENT.encode(), AGENT.replace("\n", "\r\n").encode("utf-8-sig")])
def test_paths_are_relative_to_the_file(tmp_path, saved):
    (tmp_path / "agent.toml").write_bytes(saved)
    config = read_config(tmp_path / "agent.toml", AgentConfig)
    assert (config.state, config.images) == (tmp_path / "state", Path("/photos"))
    assert config.broker.port == 8883


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (AGENT.replace("images", "imags").encode(), "unknown field `imags`"),
        ((AGENT + "port = 1").encode(), "unknown field `port` - at `\\$.broker`"),
        ((AGENT + "threads = 1").encode(), "`threads`.*Move it above"),
        (AGENT.replace('state = "state"\n', "").encode(), "missing required field `state`"),
        (('threads = "2"\n' + AGENT).encode(), "threads"),
        (AGENT.replace("/photos", "C:\\new\\bench").encode(), "single quotes"),
        (AGENT.replace("/photos", "").encode(), "path is empty"),
        (AGENT.replace('"state"', "state").encode(), "line 1"),
        (AGENT.replace("= ", "=\xa0").encode(), r"state =\\xa0"),
        (AGENT.replace("/photos", "~nobody-here/photos").encode(), "no known user"),
        (AGENT.encode("utf-16"), "Save it as UTF-8"),
        (b"a = " + b"[" * 100_000, "recursion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(tmp_path, saved, message):
    (tmp_path / "agent.toml").write_bytes(saved)
    with pytest.raises(InputError, match=rf"agent\.toml.*{message}"):
        read_config(tmp_path / "agent.toml", AgentConfig)


@pytest.mark.parametrize("role", ["agent", "authenticator", "coordinator", "broker"])
def test_every_daemon_names_a_wrong_key(tmp_path, role):
    (tmp_path / "role.toml").write_text('stat = "here"')
    assert "`stat`" in fededauth(role, "run", "--config", tmp_path / "role.toml", expect=2).stderr
