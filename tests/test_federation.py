import json

import pytest

from fededauth_protocol import state
from fededauth_protocol.errors import InputError
from fededauth_protocol.federation import Sites, admit, found, read_roster
from fededauth_protocol.files import write_json
from fededauth_protocol.identity import Identity, Keys
from fededauth_protocol.signed import sign
from fededauth_protocol.subject import Subject


def test_private_keys_are_private_and_never_replaced(tmp_path):
    identity = Keys.create(tmp_path, "lab").identity
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*.pem")} == {0o600}
    assert Keys.create(tmp_path, "lab").identity == identity
    with pytest.raises(InputError, match="already holds the keys of lab"):
        Keys.create(tmp_path, "other")


@pytest.mark.parametrize("name", ["a/b", "#", "+", "", "Lab", "../x", "lab\n", "a" * 64])
def test_a_name_cannot_act_as_a_topic_or_path(name):
    with pytest.raises(InputError, match="not a usable name"):
        Keys.generate(name)


def test_only_the_operator_signs_the_roster(federation):
    path = federation.folder / "roster.json"
    roster = read_roster(path, federation.trust)
    assert [site.name for site in roster.sites] == ["lab-a", "lab-b", "lab-c"]
    write_json(path, sign(federation.keys["coordinator"], roster))
    with pytest.raises(InputError, match="not signed by operator"):
        read_roster(path, federation.trust)


def test_a_roster_survives_being_saved_again(federation):
    path = federation.folder / "roster.json"
    text = json.dumps(json.loads(path.read_text()), indent=8).replace("\n", "\r\n")
    path.write_bytes(text.encode("utf-8-sig"))
    assert len(read_roster(path, federation.trust).sites) == 3


def test_no_two_parties_share_a_name_or_a_key(federation, tmp_path):
    operator, lab = federation.keys["operator"], federation.identities["lab-a"]
    for newcomer, reason in [
        (Keys.generate("lab-a").identity, "with other keys"),
        (Identity("twin", lab.signing_key, lab.sealing_key), "the same key"),
        (Keys.generate("coordinator").identity, "cannot be named"),
    ]:
        with pytest.raises(InputError, match=reason):
            admit(federation.folder, operator, [newcomer])
    posing = Identity("authenticator", operator.identity.signing_key, lab.sealing_key)
    with pytest.raises(InputError, match="the same key"):
        found(
            tmp_path / "new",
            "new",
            operator,
            posing,
            federation.identities["coordinator"],
            Subject(),
        )


def test_a_running_role_learns_of_a_site_admitted_later(federation):
    sites = Sites(federation.folder / "roster.json", federation.trust)
    assert "late" not in sites
    admit(federation.folder, federation.keys["operator"], [Keys.generate("late").identity])
    assert "late" in sites


def test_a_state_folder_has_one_owner_and_a_format(tmp_path):
    schema = "CREATE TABLE IF NOT EXISTS things (name TEXT)"
    first = state.State(tmp_path, schema)
    with pytest.raises(InputError, match="Another process"):
        state.State(tmp_path, schema)
    first.database.execute(f"PRAGMA user_version = {state.FORMAT + 1}")
    first.close()
    with pytest.raises(InputError, match="Upgrade"):
        state.State(tmp_path, schema)
