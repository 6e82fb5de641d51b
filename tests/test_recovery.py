"""Crashes at every write, a full disk, and backups."""

import asyncio
import gc
import os
import resource
import shutil
import time
import tracemalloc
from contextlib import closing
from itertools import count

import psutil
import pytest

from fededauth_coordinator import history
from fededauth_coordinator.ledger import Ledger
from fededauth_coordinator.round import Contribution
from fededauth_protocol import state
from fededauth_protocol.auditing import verify
from fededauth_protocol.backup import back_up, restore
from fededauth_protocol.errors import InputError, explain
from fededauth_protocol.files import write_atomically, write_config
from fededauth_protocol.lists import Roster
from fededauth_protocol.names import digest_of
from fededauth_protocol.party import Party
from fededauth_protocol.release import read_release
from fededauth_protocol.tags import verify_tag
from parties import fededauth, play, record_of, refusals, until
from scripted import final_weights

PASSPHRASE = "correct horse battery"


class Crash(BaseException):
    pass


def live(federation, folder):
    """A coordinator's whole life, from wherever its state stands: two trainings."""
    party, tag = Party(folder), federation.tag("lab-a", issued=0, expires=2e9 + 1e9)
    with closing(Ledger(party)) as ledger:
        for signer, held in party.lists.items():
            if signer not in ledger.table("lists"):
                ledger.take_list(signer, held)
        if ledger.position() is None:
            ledger.commit(0, (ledger.blobs.put(b"frozen"), ledger.blobs.put(b"0")), time.time())
        while (position := ledger.position()).number < 2 or position.done:
            if position.done:
                model = ledger.blobs.get(position.checkpoint)
                write_atomically(
                    history.release_folder(folder, position.number) / "model.onnx", model
                )
                record = record_of(model, ledger.head(), position.number)
                ledger.end_training(position.checkpoint, [], record)
            else:
                (file := ledger.spool / "update").write_bytes(b"delta")
                verified = verify_tag(tag, party.trust, federation.identities["lab-a"], 0)
                update = Contribution(verified, tag, None, digest_of(b"delta"), file)
                checkpoint = ledger.blobs.put(ledger.blobs.get(position.checkpoint) + b"+")
                ledger.commit(
                    position.number + 1, (position.frozen, checkpoint), time.time(), [update]
                )
        return ledger.blobs.get(position.checkpoint)


def test_a_crash_at_any_write_loses_nothing_and_counts_nothing_twice(
    federation, tmp_path, monkeypatch
):
    federation.list_tags()
    for crash_at in count():
        folder = shutil.copytree(federation.folder / "coordinator", tmp_path / str(crash_at))
        writes = count()

        def fsync(_, writes=writes, crash_at=crash_at):
            if next(writes) == crash_at:
                raise Crash

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                live(federation, folder)
                break
            except Crash:
                pass
        gc.collect()  # Stands in for the end of the process, which frees its lock.
        assert live(federation, folder) == b"0++"
        assert [(one.round, one.updates) for one in verify(folder).releases] == [(1, 1), (2, 2)]
        assert read_release(history.latest_release(folder), federation.trust)[2] == b"0++"
    assert crash_at > 30


def test_a_full_disk_stops_the_coordinator_with_its_state_whole(federation, stage):
    folder, limits = federation.folder / "coordinator", resource.getrlimit(resource.RLIMIT_FSIZE)

    async def script(sites, room):
        await asyncio.gather(*(site.join() for site in sites))
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        await asyncio.gather(*(site.take_turn(1) for site in sites))
        await until(lambda: history.rounds_done(folder) == 1)

    for room in (2_000_000, 5_000_000):  # Too little for an update, and then for a checkpoint.
        coordinator, *sites = stage()
        try:
            with pytest.raises(OSError, match="too large") as caught:
                play(script(sites, room), coordinator, *sites, seconds=30)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert explain(caught.value).startswith("The disk is full")
    assert not refusals(folder)
    coordinator, *sites = stage()
    play(script(sites, limits[0]), coordinator, *sites, seconds=30)
    assert final_weights(folder)["fc.bias"][0] == 1
    assert verify(folder).entries


def test_a_reconnect_at_any_step_of_a_round_is_survived(federation, stage):
    coordinator, *sites = stage()
    links = [coordinator.endpoint.link, sites[0].endpoint.link]

    def hang_up_at(link, step):
        """The connection is cut as that message comes in, and the message is lost."""
        steps, deliver = count(), link.on_message

        def receive(topic, payload):
            if next(steps) == step:
                link.on_message = deliver
                link._session._close()
            else:
                deliver(topic, payload)

        link.on_message = receive
        return lambda: link.on_message is deliver

    async def script():
        await asyncio.gather(*(site.join() for site in sites))
        cases = [(links[0], 0), (links[0], 10), (links[0], 40), (links[1], 0), (links[1], 2)]
        for number, case in enumerate(cases, 1):
            was_cut = hang_up_at(*case)
            await asyncio.gather(*(site.join() for site in sites))
            await asyncio.gather(*(site.take_turn(1, number) for site in sites))
            await until(
                lambda n=number: history.rounds_done(federation.folder / "coordinator") == n
            )
            assert was_cut()

    play(script(), coordinator, *sites, seconds=90)
    assert history.rounds_by_site(federation.folder / "coordinator") == {"lab-a": 5, "lab-b": 5}


def test_memory_disk_and_descriptors_level_off(federation, stage):
    coordinator, *sites = stage()
    folder, process = federation.folder / "coordinator", psutil.Process()

    async def after(rounds):
        for _ in range(rounds):
            await asyncio.gather(*(site.join() for site in sites))
            await asyncio.gather(*(site.take_turn(1) for site in sites))
        await until(lambda: not sites[0].orders.empty())
        files = [file for file in folder.rglob("*") if file.is_file() and "state" not in file.name]
        gc.collect()
        megabytes = tracemalloc.get_traced_memory()[0] / 1e6  # An update is 2.8, a model 10.
        return len(files), process.num_fds(), len(asyncio.all_tasks()), megabytes

    async def script():
        return await after(3), await after(12)

    tracemalloc.start()
    try:
        early, late = play(script(), coordinator, *sites)
    finally:
        tracemalloc.stop()
    assert all(after <= before + 2 for before, after in zip(early[:3], late[:3], strict=True))
    assert 10 < late[3] < early[3] + 20  # One update kept in each round would add 34.


def test_a_backup_of_a_running_role_restores_whole(federation, stage, tmp_path, broker):
    coordinator, *sites = stage()
    folder, archive = federation.folder / "coordinator", tmp_path / "backup.zip"
    config = write_config(tmp_path / "c.toml", coordinator._config)
    environment = os.environ | {"FEDEDAUTH_PASSPHRASE": PASSPHRASE}

    async def script():
        await asyncio.gather(*(site.join() for site in sites))
        await asyncio.gather(*(site.take_turn(1) for site in sites))
        await until(lambda: history.rounds_done(folder) == 1)
        await asyncio.to_thread(fededauth, "backup", archive, "-c", config, env=environment)

    play(script(), coordinator, *sites)
    assert b"PRIVATE KEY" not in archive.read_bytes()
    assert archive.stat().st_mode & 0o777 == 0o600
    with pytest.raises(InputError, match="not empty"):
        restore(archive, folder, PASSPHRASE)
    log = (folder / "audit.jsonl").read_bytes()
    shutil.rmtree(folder)
    with pytest.raises(InputError, match="not the passphrase"):
        restore(archive, folder, "another passphrase")
    damaged = bytearray(archive.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    (tmp_path / "damaged.zip").write_bytes(damaged)
    with pytest.raises(InputError, match="damaged"):
        restore(tmp_path / "damaged.zip", folder, PASSPHRASE)
    assert not folder.exists()
    fededauth("restore", archive, "--state", folder, env=environment)
    assert (folder / "audit.jsonl").read_bytes().startswith(log)
    assert len(verify(folder).restores) == 1
    assert (folder / "keys.pem").stat().st_mode & 0o777 == 0o600
    assert final_weights(folder)["fc.bias"][0] == 1
    assert stage()[0]._training.position.number == 1


def test_a_restored_operator_numbers_its_roster_past_those_it_lost(federation, tmp_path):
    back_up(federation.folder / "operator", tmp_path / "backup.zip", PASSPHRASE)
    for _ in range(2):
        with federation.register():
            pass
    shutil.rmtree(federation.folder / "operator")
    restore(tmp_path / "backup.zip", federation.folder / "operator", PASSPHRASE)
    with federation.register():
        pass
    assert federation.party("coordinator").held(Roster).serial > 3


def test_a_state_folder_has_one_owner_and_a_format(tmp_path):
    schema = "CREATE TABLE IF NOT EXISTS things (name TEXT)"
    first = state.State(tmp_path, schema)
    assert state.is_in_use(tmp_path)
    with pytest.raises(InputError, match="Another process"):
        state.State(tmp_path, schema)
    first.database.execute(f"PRAGMA user_version = {state.FORMAT + 1}")
    first.close()
    assert not state.is_in_use(tmp_path)
    with pytest.raises(InputError, match="Upgrade"):
        state.State(tmp_path, schema)
