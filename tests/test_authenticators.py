"""Several authenticators share the sites, and none has a say over another's."""

import asyncio
from collections import Counter

import pytest

from fededauth_broker.monitoring import read_status
from fededauth_coordinator import history
from fededauth_protocol.auditing import verify
from fededauth_protocol.enrolment import make_request
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.identity import Keys
from fededauth_protocol.party import Party
from fededauth_protocol.tags import verify_tag
from parties import Federation, fededauth, play, until

OWN = {"lab-a": "authenticator", "lab-b": "authenticator-2"}


@pytest.fixture
def federation(tmp_path):
    return Federation(tmp_path / "federation", [*OWN], authenticators=2)


def test_sites_are_shared_evenly_and_never_move(federation):
    assert {site: federation.trust.authenticator_of(site).name for site in OWN} == OWN
    counts = Counter(federation.trust.authenticator_of(f"lab-{n}") for n in range(2000))
    assert all(900 < count < 1100 for count in counts.values())


def test_only_a_sites_own_authenticator_can_tag_revoke_or_reach_it(federation):
    site, trust = federation.identities["lab-a"], federation.trust
    verify_tag(federation.tag("lab-a", OWN["lab-a"]), trust, site, 0)
    with pytest.raises(PeerError, match="forged tag"):
        verify_tag(federation.tag("lab-a", OWN["lab-b"]), trust, site, 0)
    with pytest.raises(PeerError, match="another authenticator's site"):
        federation.list_tags({"lab-a": 5}, signer=OWN["lab-b"])
    assert federation.party("lab-a").envelopes.peers.keys() == {OWN["lab-a"], "coordinator"}


def test_training_needs_every_list_and_follows_each(federation, stage):
    coordinator, *sites = stage(quorum=1)
    folder = federation.folder / "coordinator"
    for site in sites:
        site.tag = federation.tag(site.name, OWN[site.name])

    async def script():
        await asyncio.gather(*(site.join() for site in sites))
        await until(lambda: "no current authenticator-2 tag list" in read_status(folder).activity)
        for signer in federation.trust.list_signers[2:]:
            federation.list_tags(signer=signer)
        await asyncio.gather(*(site.take_turn(1) for site in sites))
        await until(lambda: history.rounds_done(folder) == 1)
        federation.list_tags({"lab-b": 5}, signer=OWN["lab-b"])
        await sites[0].take_turn(1, earliest=2)
        await until(lambda: history.rounds_done(folder) == 2)

    play(script(), coordinator, *sites, seconds=30)
    assert history.rounds_by_site(folder) == {"lab-a": 2, "lab-b": 1}
    assert verify(folder).entries


def test_each_rotates_its_own_keys_and_the_operator_can_add_none(federation):
    request = make_request(federation.folder / "authenticator-2", "authenticator-2", rotate=True)
    with federation.register() as register:
        register.admit(request.identity, request.verify().handover)
        with pytest.raises(InputError, match="fixed at the founding"):
            register.admit(Keys.generate("authenticator-9").identity)
    trust = federation.party("coordinator").trust
    assert trust.authenticators[:2] == (federation.identities["authenticator"], request.identity)
    trust.check_past()


def test_they_are_founded_from_their_requests(tmp_path):
    names = ["authenticator", "authenticator-3", "coordinator", "authenticator-2"]
    for name in names:
        fededauth("enrol", "request", name, cwd=tmp_path)
    files = [f"{name}.request.json" for name in names]
    create = ("federation", "create", "chips", "--broker", "mqtt://127.0.0.1")
    assert "authenticator-2 too" in fededauth(*create, *files[:3], cwd=tmp_path, expect=2).stderr
    fededauth(*create, *files, cwd=tmp_path)
    (tmp_path / "golden").mkdir()
    install = ("enrol", "install", "authenticator-3.grant.json", "--images", "golden")
    assert "fededauth authenticator run" in fededauth(*install, cwd=tmp_path).stdout
    assert len(Party(tmp_path / "authenticator-3", "authenticator").trust.authenticators) == 3
