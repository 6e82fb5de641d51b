import random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fededauth_protocol.blobs import Offer, chunk_count, decrypt
from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import CHUNK_BYTES, WINDOW
from fededauth_protocol.transfer import SEATS, TURN_SECONDS, Line, Window
from parties import SOME_DIGEST


def ciphertext_of(offer, size):
    return b"".join(offer.chunk(index).data for index in range(chunk_count(size)))


@pytest.mark.parametrize("size", [0, 1, CHUNK_BYTES - 16, CHUNK_BYTES - 15, 3 * CHUNK_BYTES])
def test_a_blob_survives_any_length(size):
    data = random.Random(size).randbytes(size)
    offer = Offer(data)
    ciphertext = ciphertext_of(offer, size)
    assert len(ciphertext) % CHUNK_BYTES == 0
    assert decrypt(offer.to("lab"), ciphertext) == data


def test_a_changed_blob_or_digest_is_refused():
    offer = Offer(b"weights")
    blob, ciphertext = offer.to("lab"), ciphertext_of(offer, 7)
    with pytest.raises(PeerError, match="does not decrypt"):
        decrypt(blob, ciphertext[::-1])
    with pytest.raises(PeerError, match="digest"):
        decrypt(msgspec.structs.replace(blob, digest=SOME_DIGEST), ciphertext)


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=45), st.floats(0, 0.5), st.integers(0, 999)
)
def test_every_chunk_counts_once_through_loss_repeats_and_reordering(sizes, loss, seed):
    chance, window, now = random.Random(seed), Window(), 0.0
    stored = {(f"site-{index}", bytes(16)): [] for index in range(len(sizes))}
    for source, size in zip(stored, sizes, strict=True):
        window.begin(source, size)
    in_flight = []
    while not all(map(window.is_complete, stored)):
        now += 1
        assert now < 20_000
        for sender, pull in window.pulls(now):
            for index in pull.indexes:
                copies = 0 if chance.random() < loss else chance.choice([1, 1, 2])
                in_flight += [((sender, pull.blob), index)] * copies
        chance.shuffle(in_flight)
        while in_flight and chance.random() < 0.95:
            source, index = in_flight.pop()
            if window.receive(source, index, now):
                stored[source].append(index)
    assert [sorted(got) for got in stored.values()] == [list(range(size)) for size in sizes]


@given(st.integers(1, 200))
def test_one_window_covers_all_senders(senders):
    window = Window()
    for index in range(senders):
        window.begin((str(index), b""), 100)
    asked = sum(len(pull.indexes) for now in (0, 0.5, 1) for _, pull in window.pulls(now))
    assert WINDOW // 2 <= asked <= WINDOW


def test_silent_senders_do_not_starve_another():
    window, honest = Window(), ("honest", b"")
    for index in range(10):
        window.begin((str(index), b""), 1000)
    window.pulls(0)
    window.begin(honest, 50)
    for _ in range(50):
        for sender, pull in window.pulls(2.5):
            for index in pull.indexes if sender == "honest" else ():
                window.receive(honest, index, 2.5)
    assert window.is_complete(honest)


def test_senders_that_drip_do_not_keep_others_waiting_for_ever():
    window, asked = Window(), set()
    for index in range(3 * WINDOW):
        window.begin((str(index), b""), 10_000)
    for now in range(1, 3 * int(TURN_SECONDS)):
        for sender, pull in window.pulls(now):
            asked.add(sender)
            window.receive((sender, b""), pull.indexes[0], now)
    assert len(asked) == 3 * WINDOW


def served(line, now):
    return [chunk for chunks in iter(lambda: line.serve(now), None) for chunk in chunks]


@given(st.integers(1, 400), st.booleans())
def test_only_so_many_are_served_at_a_time_and_all_in_the_end(peers, confirming):
    line, now, sent = Line(), 0.0, []
    for peer in range(peers):
        line.ask(str(peer), b"", [*range(16)])
    while line:
        batch = served(line, now)
        assert 0 < len(batch) <= SEATS * 16
        sent += batch
        for peer, blob, _ in batch * confirming:
            line.finish(peer, blob)
        now += 0 if confirming else TURN_SECONDS
    assert len(sent) == len(set(sent)) == 16 * peers


def test_one_who_asked_again_while_waiting_gets_nothing_twice_and_nobody_keeps_a_seat():
    line = Line()
    for now in (0, TURN_SECONDS):
        for peer in range(SEATS):
            line.ask(str(peer), b"", [0])
        if not now:
            served(line, now)
            line.ask("late", b"", [0, 1, 2])
            line.ask("late", b"", [2])
            assert not served(line, 1)
    assert [chunk for chunk in served(line, now) if chunk[0] == "late"] == [("late", b"", 2)]


def test_a_chunk_outside_the_blob_is_ignored():
    window = Window()
    window.begin(("lab", b""), 2)
    assert not window.receive(("lab", b""), 2, 0)
    assert not window.receive(("other", b""), 0, 0)
