"""The coordinator as a standing service: revocation, stale lists, later releases and rollback."""

import asyncio
import json
import urllib.request

import pytest

from fededauth_broker import mosquitto
from fededauth_broker.monitoring import Monitor, MonitoringSettings, read_status
from fededauth_broker.station import Station
from fededauth_broker.tasks import race, run
from fededauth_coordinator import history
from fededauth_protocol.auditing import verify
from fededauth_protocol.errors import PeerError
from fededauth_protocol.files import write_config
from fededauth_protocol.identity import Keys
from fededauth_protocol.messages import Inquiry, Status
from fededauth_protocol.names import digest_of
from fededauth_protocol.register import open_register
from fededauth_protocol.release import verify_release
from fededauth_protocol.tensors import pack
from parties import agree, fededauth, play, until
from scripted import final_weights


def revoke_site(federation, **options):
    with federation.register() as register:
        register.revoke("lab-b", "It left", **{"roll_back": False} | options)


def revoke_tag(federation):
    federation.list_tags({"lab-b": 5})


@pytest.mark.parametrize("revoke", [revoke_site, revoke_tag])
@pytest.mark.parametrize("moment", ["before its update", "after its update", "during aggregation"])
def test_a_revoked_site_stops_counting_mid_round(federation, stage, revoke, moment):
    coordinator, honest, revoked = stage(quorum=1)
    folder, referee = federation.folder / "coordinator", coordinator._training._referee

    def decide_and_revoke(*arguments):
        del referee.decide
        revoke(federation)
        return referee.decide(*arguments)

    async def script():
        await asyncio.gather(honest.join(), revoked.join())
        await until(lambda: not revoked.orders.empty())
        if moment != "before its update":
            await revoked.take_turn(1000)
        if moment == "during aggregation":
            referee.decide = decide_and_revoke
            await honest.take_turn(1)
        else:
            revoke(federation)
        await honest.take_turn(1)
        await until(lambda: history.rounds_done(folder) == 1)
        with pytest.raises(PeerError, match="has revoked"):
            await revoked.join()
        await until(lambda: "revoked" in read_status(folder).missing.get("lab-b", ""))

    play(script(), coordinator, honest, revoked, seconds=30)
    assert final_weights(folder)["fc.bias"][0] == 1
    assert history.rounds_by_site(folder) == {"lab-a": 1}
    assert verify(folder).entries


def test_a_later_list_cannot_lift_a_revocation(federation, stage):
    revoke_tag(federation)
    coordinator, _, site = stage()
    federation.list_tags({})

    async def script():
        await until(lambda: coordinator._ledger.table("lists")["authenticator"] == 3)
        with pytest.raises(PeerError, match="has revoked the tag"):
            await site.join()
        site.tag = federation.tag("lab-b", serial=6)
        await site.join()

    play(script(), coordinator, site, seconds=30)


@pytest.mark.parametrize("title", ["roster", "tag list"])
def test_a_stale_list_pauses_training_until_a_new_one_comes(federation, stage, title):
    coordinator, *sites = stage()
    folder = federation.folder / "coordinator"

    def sign_list(seconds):
        if title == "tag list":
            return federation.list_tags(seconds=seconds)
        with federation.register(seconds / 86400):
            return None

    async def script():
        await asyncio.gather(*(site.join() for site in sites))
        await sites[0].take_turn(1000)
        sign_list(-1)
        await sites[1].take_turn(1000)
        await until(lambda: read_status(folder).activity.startswith("Paused"))
        paused = read_status(folder)
        assert history.rounds_done(folder) == 0
        sign_list(3600)
        await asyncio.gather(*(site.take_turn(1) for site in sites))
        await until(lambda: history.rounds_done(folder) == 1)
        return paused

    paused = play(script(), coordinator, *sites, seconds=30)
    assert f"{title} 2 went stale on" in paused.activity
    assert "must" in paused.activity
    assert "never joined" in paused.missing["lab-c"]
    assert final_weights(folder)["fc.bias"][0] == 1


def test_a_late_site_brings_a_new_release_which_a_rollback_withdraws(federation, stage, broker):
    coordinator, first, late = stage(count=1, quorum=1, wait_for_sites=1)
    folder = federation.folder / "coordinator"
    config = write_config(
        folder / "o.toml", {"state": folder.parent / "operator", "broker": broker}
    )

    async def released(number):
        await until(
            lambda: history.latest_release(folder) == history.release_folder(folder, number)
        )
        await until(lambda: read_status(folder).activity.startswith("Resting"))
        await asyncio.sleep(0.1)
        return await first.join()

    async def command(*words, **options):
        return await asyncio.to_thread(fededauth, *words, "-c", config, **options)

    async def script():
        await first.join()
        await first.take_turn(1)
        await released(1)
        assert first.orders.empty()
        await late.join()
        await asyncio.gather(first.take_turn(0), late.take_turn(1000))
        tainted = (await released(2)).release.model.digest
        found = json.loads((await command("federation", "influence", "lab-b", "--json")).stdout)
        assert (found["releases"], found["safe_round"]) == ([2], 1)
        await first.join()
        revoke_site(federation, roll_back=True)
        order = await first.orders.get()
        welcome = await first.join()
        assert (order.round, welcome.withdrawn) == (3, (tainted,))
        assert verify_release(welcome.release.record, federation.trust).rounds == 1
        assert final_weights(folder)["fc.bias"][0] == 1
        with pytest.raises(PeerError, match="not a request"):
            await first.endpoint.ask("coordinator", Inquiry(), Status)
        await first.send(order, pack(first.delta(2)))
        await released(3)
        return tainted

    tainted = play(script(), coordinator, first, late)
    assert final_weights(folder)["fc.bias"][0] == 3
    assert digest_of((folder / "withdrawn/round-000002/model.onnx").read_bytes()) == tainted
    assert [(one.round, one.withdrawn, one.sites) for one in verify(folder).releases] == [
        (1, False, ["lab-a"]),
        (2, True, ["lab-a", "lab-b"]),
        (3, False, ["lab-a"]),
    ]
    influence = history.influence(folder, "lab-b")
    assert (influence.releases, influence.withdrawn) == ((), (2,))
    assert len([*(folder / "blobs").iterdir()]) == 4  # Frozen, the start, and two trainings' ends.


@pytest.mark.parametrize("reached", ["authenticator", "coordinator"])
def test_a_role_that_missed_the_roster_gets_it_from_the_other(federation, broker, reached):
    with open_register(federation.folder / "operator") as register:
        register.admit(Keys.generate("lab-new").identity)
    federation.party(reached).take(register.party.bulletin())
    parties, stations = [*map(federation.party, federation.trust.daemons)], []
    for party in parties:
        (party.folder / "spool").mkdir()
        stations.append(Station(party, broker, MonitoringSettings(), agree, lambda: Status("")))

    async def script():
        await until(lambda: all("lab-new" in party.envelopes.peers for party in parties))
        config = {"state": federation.folder / "operator", "broker": broker}
        words = ("status", "-c", write_config(federation.folder / "o.toml", config))
        assert "lacks" not in (await asyncio.to_thread(fededauth, *words)).stdout
        with open_register(config["state"]):
            pass
        return (await asyncio.to_thread(fededauth, *words)).stdout

    assert play(script(), *stations, seconds=30).count("lacks the current roster") == 2


def test_metrics_are_served_on_loopback(federation):
    settings = MonitoringSettings(metrics_port=mosquitto.free_port())
    status = Status("Busy", missing={"lab-a": "away"}, figures={"round": 7})
    monitor = Monitor(
        federation.party("coordinator"), settings, lambda: status, lambda: {"x_total": 2}
    )

    def scrape():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return direct.open(f"http://127.0.0.1:{settings.metrics_port}/metrics").read().decode()

    async def script():
        await asyncio.sleep(0.1)
        return await asyncio.to_thread(scrape)

    page = run(race(monitor.run(1), script()))
    assert {"fededauth_round 7.0", "fededauth_sites_missing 1.0", "fededauth_x_total 2.0"} < set(
        page.splitlines()
    )
    assert "fededauth_roster_expiry_timestamp_seconds" in page
    assert "lab-a" not in page
