import hashlib
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fededauth_protocol import envelope
from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import CHUNK_BYTES, Chunk, Decision, Denied, Letter, Pull
from fededauth_protocol.signed import sign
from fededauth_protocol.tags import Refusal
from fededauth_protocol.trust import Amendment
from parties import SOME_DIGEST, Federation

ID = bytes(16)


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    return Federation(tmp_path_factory.mktemp("federation"), ["lab-a", "lab-b"])


@given(st.text(max_size=500))
def test_a_letter_arrives_as_written(parties, text):
    letter = Letter(ID, "reply", Denied(text))
    wrapped = parties.envelopes("lab-a").wrap("coordinator", letter)
    assert parties.envelopes("coordinator").unwrap(*wrapped) == ("lab-a", letter)


@given(st.data(), st.sampled_from([Letter(ID, "reply", Denied("no")), Pull(ID, (1, 2))]))
def test_any_flipped_bit_is_refused(parties, data, message):
    topic, payload = parties.envelopes("lab-a").wrap("coordinator", message)
    changed = bytearray(payload)
    changed[data.draw(st.integers(0, len(payload) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(PeerError):  # A flip can make it a notice, which the next step checks.
        parties.trust.amended(parties.envelopes("coordinator").unwrap(topic, bytes(changed))[1])


@given(st.binary(max_size=300), st.booleans())
def test_signed_nonsense_is_refused(parties, body, sealed):
    topic = "fededauth/test/coordinator/lab-a"
    header = envelope._HEADER.pack(1, 1, sealed)
    context = envelope._context(topic, header)
    body = parties.identities["coordinator"].seal(body, context) if sealed else body
    signature = parties.keys["lab-a"].sign(context + hashlib.sha256(body).digest())
    with pytest.raises(PeerError, match="malformed"):
        parties.envelopes("coordinator").unwrap(topic, header + signature + body)


@pytest.mark.parametrize(
    ("reader", "topic", "reason"),
    [
        ("coordinator", "fededauth/test/coordinator/lab-b", "not signed by lab-b"),
        ("authenticator", "fededauth/test/authenticator/lab-a", "not signed by lab-a"),
        ("coordinator", "fededauth/other/coordinator/lab-a", "not on the roster"),
        ("coordinator", "fededauth/test/coordinator/stranger", "not on the roster"),
    ],
)
def test_a_message_moved_to_another_topic_is_refused(parties, reader, topic, reason):
    _, payload = parties.envelopes("lab-a").wrap("coordinator", Pull(ID, (0,)))
    with pytest.raises(PeerError, match=reason):
        parties.envelopes(reader).unwrap(topic, payload)


def test_a_message_from_an_earlier_epoch_is_refused(parties):
    wrapped = parties.envelopes("lab-a").wrap("coordinator", Pull(ID, (0,)))
    amendment = Amendment(federation="test", epoch=2)
    restored = parties.trust.amended(sign(parties.keys["operator"], amendment))
    with pytest.raises(PeerError, match="another epoch"):
        replace(parties.envelopes("coordinator"), trust=restored).unwrap(*wrapped)


def test_size_is_capped_first(parties):
    with pytest.raises(PeerError, match="oversize"):
        parties.envelopes("coordinator").unwrap("any", bytes(200_000))


def test_a_chunk_with_the_longest_names_fits_the_smallest_broker_limit(tmp_path):
    site = "a" * 63
    sender = Federation(tmp_path, [site]).envelopes(site)
    sender = replace(sender, trust=msgspec.structs.replace(sender.trust, federation="f" * 63))
    topic, payload = sender.wrap("authenticator", Chunk(ID, 2**31 - 1, bytes(CHUNK_BYTES)))
    assert len(topic) + len(payload) + 16 < 128_000


def test_a_tag_and_a_refusal_look_alike_on_the_wire(parties):
    refusal = Refusal(
        federation="test", site="lab-a", dataset=SOME_DIGEST, verdict="review", reason="", issued=0
    )
    decisions = [
        Decision(parties.tag("lab-a"), True),
        Decision(sign(parties.keys["authenticator"], refusal), False),
    ]
    sender = parties.envelopes("authenticator")
    tag, refused = (sender.wrap("lab-a", Letter(ID, "reply", one))[1] for one in decisions)
    assert len(tag) == len(refused)
    assert tag[:6] == refused[:6]
