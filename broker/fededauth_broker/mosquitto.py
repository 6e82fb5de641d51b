"""Mosquitto as a child process, and the config that it gets."""

import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fededauth_protocol.certificates import CA_FILE, TLS_FILE
from fededauth_protocol.envelope import MAX_PACKET_BYTES
from fededauth_protocol.errors import FedEDAuthError, SetupError
from fededauth_protocol.files import read_json, write_atomically, write_json
from fededauth_protocol.trust import Trust

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
LOG_FILE = "mosquitto.log"
MAX_LOG_BYTES = 8 << 20
_CONFIG_FILE, _ACL_FILE, _CRL_FILE = "mosquitto.conf", "mosquitto.acl", "mosquitto.crl"
_PROCESS_FILE = "mosquitto.json"
_START_SECONDS = 20
_OPEN_FILES = 10240
"""The most that macOS allows."""
# Where packages put it, often off a user's PATH.
_FOLDERS = ("/usr/sbin", "/usr/local/sbin", "/opt/homebrew/sbin", r"C:\Program Files\mosquitto")


def find_mosquitto() -> str | None:
    """`FEDEDAUTH_MOSQUITTO` names the program, if it is somewhere unusual."""
    folders = os.pathsep.join([*os.get_exec_path(), *_FOLDERS])
    found = shutil.which(os.environ.get("FEDEDAUTH_MOSQUITTO", "mosquitto"), path=folders)
    return found and str(Path(found).absolute())


def require_mosquitto() -> str:
    if (program := find_mosquitto()) is None:
        raise SetupError(
            "Mosquitto is not installed. Install it (apt install mosquitto, brew install "
            'mosquitto), or on loopback set program = "amqtt" for a slower embedded broker.'
        )
    return program


def allow_many_files() -> None:
    """The usual soft limit of 1,024 is too few for a thousand connections. Children inherit it."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard), hard)
            )


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def mutual_tls(folder: Path, trust: Trust, crl: str | None) -> str:
    """Writes the access rules, and gives the lines of config that demand a certificate.

    Each party reads only its own inbox, and writes only under its own name: a site to the
    roles, and to itself for `doctor`.
    """
    root, roles = f"fededauth/{trust.federation}", trust.daemons
    rules = [f"pattern read {root}/%u/+"]
    rules += [f"pattern write {root}/{recipient}/%u" for recipient in (*roles, "%u")]
    rules += [f"user {role}\ntopic write {root}/+/{role}" for role in roles]
    write_atomically(folder / _ACL_FILE, "\n".join([*rules, ""]).encode(), private=True)
    if crl:
        write_atomically(folder / _CRL_FILE, crl.encode())
    return (
        f"cafile {CA_FILE}\ncertfile {TLS_FILE}\nkeyfile {TLS_FILE}\n"
        + (f"crlfile {_CRL_FILE}\n" if crl else "")
        + "require_certificate true\n"
        "use_identity_as_username true\n"
        # Without this, any site could throw the coordinator off by taking its client id.
        "use_username_as_clientid true\n"
        "allow_anonymous false\n"
        "retain_available false\n"
        f"acl_file {_ACL_FILE}\n"
    )


def start_mosquitto(
    folder: Path, port: int, access: str = "allow_anonymous true\n", host: str = LOOPBACK
) -> subprocess.Popen[bytes]:
    """Returns once it accepts connections. Paths in `access` are relative to `folder`."""
    program = require_mosquitto()
    allow_many_files()
    user = _user_for(port)
    config = (
        f"listener {port} {host}\n"
        "persistence false\n"
        "set_tcp_nodelay true\n"
        f"max_packet_size {MAX_PACKET_BYTES}\n"
        f"max_queued_bytes {16 << 20}\n"
        "log_dest stderr\n" + (f"user {user}\n" if user else "") + access
    )
    write_atomically(folder / _CONFIG_FILE, config.encode())
    with _readable_by(user, folder) as home, (folder / LOG_FILE).open("ab") as output:
        process = subprocess.Popen(
            [program, "-c", _CONFIG_FILE],
            cwd=home,
            # glibc would hand back, and fault in again, each window of chunks: 3 times the CPU.
            env={"MALLOC_TRIM_THRESHOLD_": str(32 << 20)} | os.environ,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        try:
            with suppress(psutil.NoSuchProcess):
                started = psutil.Process(process.pid).create_time()
                write_json(folder / _PROCESS_FILE, (process.pid, started))
            wait_until_listening(process, port, folder / LOG_FILE, host)
            time.sleep(0.3 if "keyfile" in access else 0)  # It reads its keys after it binds.
        except BaseException:
            stop(process)
            raise
    return process


def _user_for(port: int) -> str | None:
    """Started as root, Mosquitto changes user before it opens its port or its files."""
    if sys.platform == "win32" or os.geteuid() != 0:
        return None
    if port < 1024:
        log.warning("Mosquitto stays root to open port %d. Its systemd unit avoids that", port)
        return "root"
    import pwd

    return "mosquitto" if any(one.pw_name == "mosquitto" for one in pwd.getpwall()) else "nobody"


@contextmanager
def _readable_by(user: str | None, folder: Path) -> Iterator[Path]:
    """The state folder stays root's. Another user gets copies, for as long as it takes to start."""
    if user in (None, "root"):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="fededauth-") as copies:
        for file in {folder / CA_FILE, folder / TLS_FILE, *folder.glob("mosquitto.*")}:
            if file.exists() and not file.name.startswith(LOG_FILE):
                shutil.chown(shutil.copy(file, copies), user)
        shutil.chown(copies, user)
        yield Path(copies)


def stop_orphan(folder: Path) -> None:
    """The one that this folder's broker started before it was killed. It still holds the port."""
    if (folder / _PROCESS_FILE).exists():
        pid, started = read_json(folder / _PROCESS_FILE, tuple[int, float])
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process = psutil.Process(pid)
            if abs(process.create_time() - started) < 1 and "mosquitto" in process.name():
                process.kill()
                while process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.02)


def wait_until_listening(
    process: subprocess.Popen[bytes], port: int, its_log: Path, host: str = LOOPBACK
) -> None:
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    give_up = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < give_up:
        with suppress(OSError), socket.create_connection((host, port), 1):
            return
        time.sleep(0.02)
    raise FedEDAuthError(f"The broker did not start. See {its_log}.")


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
