import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fededauth_coordinator.membership import ABSENT_AFTER, Membership
from fededauth_coordinator.round import Round
from fededauth_protocol.blobs import Offer
from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import Update
from fededauth_protocol.names import digest_of
from parties import SOME_DIGEST, Federation

SITES = [f"lab-{index:02d}" for index in range(20)]
BLOB = Offer(b"").to("coordinator")
NOW = time.time()


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    return Federation(tmp_path_factory.mktemp("federation"), SITES)


def joined(parties, sites=SITES):
    membership = Membership(parties.trust, parties.identities)
    for site in sites:
        membership.join(site, parties.tag(site), NOW)
    return membership


def open_round(parties, quorum=1):
    return Round(
        7, SOME_DIGEST, dict.fromkeys(SITES[:3]), quorum, NOW + 60, joined(parties, SITES[:4])
    )


@given(st.lists(st.tuples(st.sampled_from(SITES[:4]), st.integers(6, 8), st.booleans())))
def test_any_order_of_messages_counts_each_site_once_and_in_site_order(parties, messages):
    round_ = open_round(parties)
    expected = {site for site, number, based in messages if number == 7 and based} - {SITES[3]}
    accepted = []
    for site, number, based in messages:
        update = Update(number, SOME_DIGEST if based else digest_of(b"x"), parties.tag(site), BLOB)
        try:
            round_.accept(site, update, Path(), NOW)
        except PeerError:
            continue
        accepted.append(site)
    counted, dropped = round_.close(NOW)
    assert sorted(accepted) == [one.tag.site for one in counted] == sorted(expected)
    assert set(dropped) == set(SITES[:3]) - expected


def test_nothing_counts_without_a_quorum_or_after_the_deadline(parties):
    round_ = open_round(parties, quorum=2)
    updates = [Update(7, SOME_DIGEST, parties.tag(site), BLOB) for site in SITES[:2]]
    round_.accept(SITES[0], updates[0], Path(), NOW)
    with pytest.raises(PeerError, match="deadline"):
        round_.accept(SITES[1], updates[1], Path(), NOW + 61)
    assert round_.close(NOW + 61)[0] == []
    with pytest.raises(PeerError, match="not open"):
        round_.accept(SITES[1], updates[1], Path(), NOW)


def test_a_tag_that_runs_out_before_the_close_does_not_count(parties):
    round_ = open_round(parties)
    update = Update(7, SOME_DIGEST, parties.tag(SITES[0], expires=NOW + 5), BLOB)
    round_.accept(SITES[0], update, Path(), NOW)
    counted, dropped = round_.close(NOW + 6)
    assert (counted, dropped[SITES[0]]) == ([], "expired tag")


def test_an_old_message_excuses_nobody(parties):
    round_ = open_round(parties)
    round_.excuse(SITES[0], 6)
    round_.excuse(SITES[1], 7)
    assert round_.awaited == {SITES[0], SITES[2]}


def run_rounds(membership, count, failing=()):
    random, turns = np.random.default_rng(0), Counter()
    for number in range(1, count + 1):
        cohort = membership.choose(number, 5, 3, NOW, random)
        assert len(cohort) == 5
        turns.update(cohort)
        for site in cohort:
            membership.took_part(site, number, delivered=site not in failing)
    return turns


def test_turns_are_even(parties):
    turns = run_rounds(joined(parties), 100)
    assert len(turns) == 20
    assert 18 <= min(turns.values()) <= max(turns.values()) <= 32


def test_a_site_that_never_delivers_is_called_ever_more_rarely(parties):
    assert run_rounds(joined(parties), 100, failing={SITES[0]})[SITES[0]] <= 4


def test_a_resting_site_is_called_to_make_a_quorum(parties):
    membership = joined(parties, SITES[:3])
    membership.took_part(SITES[0], 1, delivered=False)
    assert membership.choose(2, 3, 3, NOW, np.random.default_rng(0)) == set(SITES[:3])


def test_a_round_that_is_run_again_draws_the_same_recipes(parties):
    membership, draws = joined(parties, SITES[:3]), set()
    for site in SITES[:3]:
        random = np.random.default_rng(0)
        membership.choose(1, 3, 3, NOW, random)
        draws.add(random.integers(2**31))
        membership.took_part(site, 1, delivered=False)
    assert len(draws) == 1


def test_a_silent_site_becomes_absent(parties):
    membership = joined(parties, SITES[:1])
    assert membership.present(NOW) == SITES[:1]
    assert membership.present(NOW + ABSENT_AFTER + 1) == []
