"""One site's excess does not stop the others."""

import asyncio
import os
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from fededauth_broker import endpoint as endpoints
from fededauth_coordinator import history
from fededauth_protocol import flood
from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import Done, Hello, Letter, Pull, Update
from fededauth_protocol.tensors import pack
from parties import plain_client, play, until


@given(st.lists(st.floats(0, 2), min_size=1, max_size=200))
def test_a_sender_within_the_rate_is_never_muted_and_one_past_the_burst_is(gaps):
    gate, now = flood.Floodgate(), 0.0
    for gap in gaps:
        now += gap
        gate.charge("steady", flood.RATE * gap, now)
    gate.charge("loud", flood.BURST + 1, now)
    assert gate.muted(now) == {"loud"}
    assert not gate.muted(now + flood.MUTED_SECONDS + 1)


@pytest.mark.parametrize("kind", ["junk", "large junk", "requests", "stranger"])
def test_a_flood_is_shut_out_and_rounds_go_on(federation, stage, broker, kind):
    coordinator, honest, _ = stage(quorum=1, wait_for_sites=1)
    topic, request = federation.envelopes("lab-b").wrap(
        "coordinator", Letter(bytes(16), "request", Hello())
    )
    payload = {"large junk": bytes(120_000), "requests": request}.get(kind, b"junk")
    topic, over = (
        topic.replace("lab-b", "nobody") if kind == "stranger" else topic,
        threading.Event(),
    )

    def send(client):
        for _ in range(200_000_000 // max(len(payload), 2000)):
            client.publish(topic, payload).wait_for_publish(5)
            if over.is_set():
                return

    async def script(client):
        await honest.join()
        sending = asyncio.create_task(asyncio.to_thread(send, client))
        try:
            await until(lambda: coordinator.endpoint.muted)
            for _ in range(2):
                await honest.take_turn(1)
            await until(lambda: history.rounds_done(federation.folder / "coordinator") == 2)
            assert topic not in coordinator.endpoint.link.topics
            assert "fededauth/test/coordinator/+" not in coordinator.endpoint.link.topics
        finally:
            over.set()
            await sending

    with plain_client(broker) as (client, _):
        play(script(client), coordinator, honest, seconds=60)
    assert coordinator.endpoint.dropped.total() <= 2 * flood.BURST


def test_a_muted_site_is_heard_again(federation, broker, monkeypatch):
    monkeypatch.setattr(flood, "MUTED_SECONDS", 1)
    monkeypatch.setattr(endpoints, "LETTER_COST", flood.BURST)
    site, coordinator = (federation.endpoint(name, broker) for name in ("lab-a", "coordinator"))

    async def script():
        await site.ask("coordinator", Hello(), Done)
        assert coordinator.muted == {"lab-a"}
        return await site.ask("coordinator", Hello(), Done)

    assert play(script(), site, coordinator, seconds=20) == Done()


def test_pulling_without_end_fills_no_memory_and_starves_nobody(federation, broker):
    coordinator, honest, greedy = (
        federation.endpoint(name, broker) for name in ("coordinator", "lab-a", "lab-b")
    )
    data = os.urandom(8_000_000)

    async def script():
        await asyncio.gather(*(one.ask("coordinator", Hello(), Done) for one in (honest, greedy)))
        with coordinator.blobs.offer(data) as offer:
            offer.to("lab-b")
            for _ in range(1000):  # For 4 GB.
                greedy._send("coordinator", Pull(offer.id, tuple(range(32))))
            return await honest.blobs.fetch("coordinator", offer.to("lab-a"), len(data))

    assert play(script(), coordinator, honest, greedy, seconds=60) == data
    assert coordinator.link.bytes_sent < 1e9


@pytest.mark.parametrize(("size", "reason"), [(2**31 - 1, "oversize"), (2_000_000, "deadline")])
def test_a_huge_or_endless_blob_costs_only_its_senders_turn(federation, stage, size, reason):
    coordinator, honest, hostile = stage(quorum=1, deadline_seconds=3)
    folder = federation.folder / "coordinator"
    hostile.endpoint.blobs.receive = lambda *_: False  # It never sends a chunk.

    async def script():
        await asyncio.gather(honest.join(), hostile.join())
        order = await hostile.orders.get()
        await honest.take_turn(1)
        with hostile.endpoint.blobs.offer(pack(hostile.delta(1000))) as offer:
            blob = replace(offer.to("coordinator"), size=size)
            update = Update(order.round, order.model.digest, hostile.tag, blob)
            with pytest.raises(PeerError, match=reason):
                await hostile.endpoint.ask("coordinator", update, Done)
        await honest.take_turn(1)
        await until(lambda: history.rounds_done(folder) == 2)

    play(script(), coordinator, honest, hostile, seconds=30)
    assert history.rounds_by_site(folder) == {"lab-a": 2}
