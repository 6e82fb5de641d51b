"""Requests, grants, renewal and rotation, as files."""

import json
import time

import pytest
from cryptography.x509 import DNSName, verification
from msgspec.structs import replace

from fededauth_broker.monitoring import expiries
from fededauth_protocol import certificates
from fededauth_protocol.enrolment import Grant, install, make_request
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import write_json
from fededauth_protocol.identity import Identity, Keys
from fededauth_protocol.lists import ROSTER_FILE, Roster
from fededauth_protocol.party import Party
from fededauth_protocol.register import found, open_register
from fededauth_protocol.signed import sign
from fededauth_protocol.subject import Subject
from fededauth_protocol.trust import Amendment, Handover, hand_over
from parties import Enrolled, fededauth


@pytest.fixture
def group(tmp_path):
    return Enrolled(tmp_path)


def test_private_keys_stay_private_and_at_home(group):
    files = [file for file in group.folder.rglob("*") if file.is_file()]
    secret = [file for file in files if b"PRIVATE KEY" in file.read_bytes()]
    assert {file.name for file in secret} == {"keys.pem", "tls.pem", "authority.pem"}
    assert {file.stat().st_mode & 0o777 for file in secret} == {0o600}
    assert {file.parent.stat().st_mode & 0o777 for file in secret} == {0o700}
    assert len({file.read_bytes() for file in secret}) == len(secret)
    with pytest.raises(InputError, match="already holds the keys of lab-a"):
        make_request(group.folder / "lab-a", "other")
    with pytest.raises(InputError, match="holds other files"):
        make_request(group.folder, "new")


@pytest.mark.parametrize("name", ["a/b", "#", "+", "", "Lab", "../x", "lab\n", "a" * 64])
def test_a_name_cannot_act_as_a_topic_or_path(name):
    with pytest.raises(InputError, match="not a usable name"):
        Keys.generate(name)


def test_a_site_is_not_told_who_else_belongs(group):
    assert "lab-b" not in group.grant(make_request(group.folder / "lab-a", "lab-a")).admission.text


def test_only_the_brokers_certificate_serves_for_the_broker(group):
    def read(name, file="tls.pem"):
        return certificates.read_certificate(group.folder / name / file)

    policy = verification.PolicyBuilder().store(verification.Store([read("lab-a", "ca.pem")]))
    verifier = policy.build_server_verifier(DNSName("localhost"))
    assert len(verifier.verify(read("broker"), [])) == 2
    with pytest.raises(verification.VerificationError):
        verifier.verify(read("lab-a"), [])


def test_a_changed_request_or_grant_is_refused(group):
    request = make_request(group.folder / "new", "new")
    with pytest.raises(PeerError, match="another name"):
        replace(request, identity=replace(request.identity, name="old")).verify()
    grant = group.grant(request)
    text = grant.admission.text.replace("localhost", "elsewhere")
    with pytest.raises(PeerError, match="not signed by operator"):
        Grant(grant.operator, replace(grant.admission, text=text)).verify()
    with pytest.raises(InputError, match="for other keys"):
        install(group.folder / "lab-a", grant.verify())


def test_no_two_parties_share_a_name_or_a_key(group):
    lab = Party(group.folder / "lab-a").keys.identity
    for newcomer, reason in [
        (Keys.generate("lab-a").identity, "--lost-keys"),
        (Identity("twin", lab.signing_key, lab.sealing_key), "the same key"),
        (Keys.generate("operator").identity, "Nobody else"),
    ]:
        with pytest.raises(InputError, match=reason), open_register(group.operator) as register:
            register.admit(newcomer)
    assert Party(group.operator).held(Roster).sites.keys() == {"lab-a", "lab-b"}
    posing = replace(Keys.create(group.folder / "o", "operator").identity, name="authenticator")
    with pytest.raises(InputError, match="the same key"):
        found(group.folder / "o", "new", [posing], Keys.generate("coordinator").identity, Subject())


def test_the_operator_cannot_stand_in_for_the_authenticator(group):
    operator, stand_in = Party(group.operator), Keys.generate("authenticator")
    with pytest.raises(InputError, match="Only its old keys"):
        group.grant(make_request(group.folder / "fake", "authenticator"), lost_keys=True)
    site = Party(group.folder / "lab-a")
    for signer in (operator.keys, stand_in, Keys.load(group.folder / "coordinator")):
        handover = hand_over(signer, stand_in)
        forged = Amendment(federation="test", epoch=2, role="authenticator", handover=handover)
        with pytest.raises(PeerError, match="not signed by authenticator"):
            site.amend(sign(operator.keys, forged))
    admission = group.grant(make_request(site.folder, "lab-a")).verify()
    swapped = replace(
        admission, trust=replace(admission.trust, authenticators=(stand_in.identity,))
    )
    with pytest.raises(InputError, match="does not follow from the keys"):
        install(site.folder, swapped)
    assert Party(site.folder).trust == operator.trust


def test_the_operator_cannot_slip_in_a_retired_key(group):
    operator, fake = Keys.load(group.operator), Keys.generate("authenticator")
    admission = group.grant(make_request(group.folder / "new", "new")).verify()
    unwilling = Handover(successor=admission.trust.authenticators[0], consent=hand_over(fake, fake))
    amendment = Amendment(
        federation="test", epoch=2, role="authenticator", handover=sign(fake, unwilling)
    )
    for amendments in ((), (sign(operator, amendment),)):
        trust = replace(admission.trust, former=(fake.identity,), amendments=amendments)
        with pytest.raises(PeerError, match=r"do not bear out|not signed by authenticator"):
            Grant(operator.identity, sign(operator, replace(admission, trust=trust))).verify()


def test_expiry_is_announced_and_renewal_keeps_the_identity(group):
    folder = group.folder / "lab-a"
    before = Party(folder).keys.identity
    short = group.grant(make_request(folder, "lab-a"), days=10).verify()
    ((_, _, warning),) = expiries(install(folder, short), time.time())
    assert "expires on" in warning
    assert "fededauth enrol request lab-a" in warning
    renewed = install(folder, group.grant(make_request(folder, "lab-a")).verify())
    assert [text for *_, text in expiries(renewed, time.time())] == [None]
    assert renewed.keys.identity == before
    with pytest.raises(InputError, match="an earlier request"):
        install(folder, short)


@pytest.mark.parametrize("name", ["lab-a", "authenticator", "coordinator"])
def test_any_party_can_rotate_its_keys(group, name):
    folder = group.folder / name
    old, certificate = Keys.load(folder), certificates.read_certificate(folder / "tls.pem")
    request = make_request(folder, name, rotate=True)
    assert make_request(folder, name).identity == request.identity != old.identity
    assert Party(folder).keys.identity == old.identity
    admission = group.grant(request).verify()
    for _ in range(2):
        assert install(folder, admission).keys.identity == request.identity
    operator = Party(group.operator)
    roster = operator.held(Roster)
    assert (roster.sites | operator.trust.roles)[name] == request.identity
    assert certificates.revoked_serials(roster.crl) == {certificate.serial_number}
    other = install(
        group.folder / "lab-b", group.grant(make_request(group.folder / "lab-b", "lab-b")).verify()
    )
    assert other.trust == operator.trust


def test_a_retired_operator_key_signs_no_roster(group):
    old, coordinator = Party(group.operator), Party(group.folder / "coordinator")
    with open_register(group.operator) as register:
        register.rotate()
    coordinator.take(register.party.bulletin())
    assert coordinator.trust.operator == Keys.load(group.operator).identity != old.keys.identity
    forged = replace(old.bulletin(), signed=sign(old.keys, replace(old.held(Roster), serial=99)))
    with pytest.raises(PeerError, match="not signed by operator"):
        coordinator.take(forged)
    write_json(coordinator.folder / ROSTER_FILE, forged)
    assert Party(coordinator.folder).held(Roster) is None


def test_a_running_role_takes_a_newer_roster_and_no_older(group):
    coordinator, first = Party(group.folder / "coordinator"), Party(group.operator).bulletin()
    group.grant(make_request(group.folder / "late", "late"))
    saved = json.loads((group.operator / ROSTER_FILE).read_text())
    text = json.dumps(saved, indent=8).replace("\n", "\r\n")
    (coordinator.folder / ROSTER_FILE).write_bytes(text.encode("utf-8-sig"))
    coordinator.refresh()
    assert "late" in coordinator.envelopes.peers
    with pytest.raises(PeerError, match="already held"):
        coordinator.take(first)
    write_json(coordinator.folder / ROSTER_FILE, first)
    coordinator.refresh()
    assert "late" in coordinator.envelopes.peers


def test_install_names_a_wrong_file_or_folder_and_ignores_no_option(group):
    def run(file, folder, **options):
        words = ("enrol", "install", file, "--images", folder)
        return fededauth(*words, cwd=group.folder, **options).stderr

    write_json(group.folder / "request", request := make_request(group.folder / "lab-a", "lab-a"))
    write_json(group.folder / "grant", group.grant(request))
    for file in ("lot/a.png", "photos/authentic/a.png", "others/authentic/a.png"):
        write_json(group.folder / file, 0)
    assert "is a request" in run("request", "photos", expect=2)
    assert "no class folders" in run("grant", "lot", expect=2)
    run("grant", "photos")
    run("grant", "photos")
    assert "Change `images` there" in run("grant", "others", expect=2)
