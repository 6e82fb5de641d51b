"""Any change to a log is found, and so is an update that had no valid tag."""

import shutil
import time
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fededauth_agent.ledger import Ledger as AgentLedger
from fededauth_coordinator.config import MAX_COHORT, RoundSettings
from fededauth_protocol import events
from fededauth_protocol.audit import AuditedState
from fededauth_protocol.auditing import MAX_LINE_BYTES, verify
from fededauth_protocol.errors import AuditError, FedEDAuthError, InputError
from parties import SOME_DIGEST, Federation

ROUND = events.RoundClosed(1, SOME_DIGEST, (events.Counted("lab-a", 5, SOME_DIGEST),))


def write(federation, *happenings, role="coordinator"):
    with closing(AuditedState(federation.party(role), "")) as state:
        for event in happenings:
            with state.transaction():
                state.log(event)
        return state.head()


def opening(federation, /, revoked_sites=(), revoked_tags=None, roster_life=60, **tag):
    federation.list_tags(revoked_tags)
    return [
        events.RosterTaken(1, time.time() + roster_life, SOME_DIGEST, revoked_sites),
        events.TagListTaken(
            federation.party("coordinator").bulletin("authenticator").signed, "authenticator"
        ),
        events.TagShown(federation.tag("lab-a", **tag), "lab-a"),
    ]


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    federation = Federation(tmp_path_factory.mktemp("audit"), ["lab-a"])
    write(federation, *opening(federation), ROUND, events.Released(1, SOME_DIGEST))
    log = federation.folder / "coordinator/audit.jsonl"
    (release,) = verify(log.parent).releases
    assert (release.updates, release.sites) == (1, ["lab-a"])
    return log, log.read_bytes()


@given(st.data())
def test_any_edit_is_found(logged, data):
    log, whole = logged
    at = data.draw(st.integers(0, len(whole)))
    edited = (
        whole[:at] + data.draw(st.binary(max_size=2)) + whole[at + data.draw(st.integers(0, 2)) :]
    )
    lines = data.draw(st.lists(st.sampled_from(whole.splitlines(True)), max_size=6))
    for changed in {edited, whole[:at], b"".join(lines), whole.replace(b"\n", b"\r\n")} - {whole}:
        log.write_bytes(changed)
        with pytest.raises(AuditError):
            verify(log.parent)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"expires": time.time() - 1}, "without a valid tag"),
        ({"serial": 6}, "without a valid tag"),
        ({"federation": "other"}, "without a valid tag"),
        ({"signer": "coordinator"}, "not signed by authenticator"),
        ({"revoked_sites": ("lab-a",)}, "without a valid tag"),
        ({"revoked_tags": {"lab-a": 5}}, "without a valid tag"),
        ({"roster_life": -1}, "without current lists"),
    ],
)
def test_a_coordinator_that_breaks_the_rules_is_found(federation, changes, fault):
    write(federation, *opening(federation, **changes), ROUND)
    with pytest.raises(AuditError, match=fault):
        verify(federation.folder / "coordinator")


def test_a_round_or_a_tag_that_the_logs_do_not_bear_out_is_found(federation):
    write(federation, *opening(federation), ROUND)
    write(federation, role="authenticator")
    run, trust = federation.folder, federation.folder / "operator/trust.json"
    with pytest.raises(AuditError, match="does not record tag 5 of lab-a"):
        verify(run, trust)
    write(federation, ROUND)
    with pytest.raises(AuditError, match="counts something twice"):
        verify(run / "coordinator")


def test_a_log_that_its_owner_rewrote_is_found_by_a_sites_head(federation, tmp_path, caplog):
    folder, site = federation.folder / "coordinator", federation.folder / "lab-a"
    write(federation, *opening(federation))
    shutil.copytree(folder, tmp_path / "earlier")
    with closing(AgentLedger(site)) as ledger:
        ledger.witness(write(federation, ROUND), federation.trust)
        assert verify(folder, witnesses=[site]).entries == {"coordinator": 4}
        shutil.rmtree(folder)
        shutil.copytree(tmp_path / "earlier", folder)
        assert verify(folder).entries == {"coordinator": 3}
        with pytest.raises(AuditError, match="cut short"):
            verify(folder, witnesses=[site])
        for _ in range(2):
            ledger.witness(write(federation, events.NotReleased(1, "no")), federation.trust)
    assert "has lost its entry 4" in caplog.text
    with pytest.raises(AuditError, match="rewritten"):
        verify(folder, witnesses=[site])


def test_the_file_is_completed_after_a_crash_and_never_runs_ahead(federation):
    write(federation, *opening(federation))
    log = federation.folder / "coordinator/audit.jsonl"
    whole = log.read_bytes()
    for size in (0, 10, whole.index(b"\n") + 1, len(whole) - 1):
        log.write_bytes(whole[:size])
        write(federation)
        assert log.read_bytes() == whole
    log.write_bytes(whole + b"x")
    with pytest.raises(FedEDAuthError, match="holds more than the state"):
        write(federation)


def test_a_missing_log_or_head_is_a_fault(federation):
    folder = federation.folder / "coordinator"
    with pytest.raises(InputError, match="holds no audit"):
        verify(folder)
    for file in ("audit.jsonl", "audit-head.json"):
        write(federation, events.Restored(0))
        (folder / file).unlink()
        with pytest.raises(AuditError, match=file):
            verify(folder)


def test_the_largest_round_fits_a_line_of_the_log(federation):
    update = events.Counted("a" * 63, 2**40, SOME_DIGEST)
    write(federation, events.RoundClosed(1, SOME_DIGEST, (update,) * MAX_COHORT))
    assert (federation.folder / "coordinator/audit.jsonl").stat().st_size < MAX_LINE_BYTES
    with pytest.raises(ValueError, match="limit for a cohort"):
        RoundSettings(cohort=MAX_COHORT + 1)
