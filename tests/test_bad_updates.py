"""A real coordinator on a real broker, with sites that the test scripts."""

import asyncio
import json
import time

import numpy as np
import pytest

from fededauth_coordinator import history
from fededauth_models.deltas import encode
from fededauth_protocol.errors import PeerError
from fededauth_protocol.files import write_config
from fededauth_protocol.tensors import pack
from parties import SOME_DIGEST, fededauth, play, refusals, until
from scripted import final_weights


def bad_updates(federation, site):
    good, conv = site.delta(1000), "layer2.0.conv1.weight"
    with_tag = {
        "no tag": None,
        "forged tag: not signed by authenticator": federation.tag("lab-b", signer="lab-b"),
        "forged tag": federation.tag("lab-b", signer="coordinator"),
        "expired tag": federation.tag("lab-b", expires=time.time() - 1),
        "replayed tag: a newer one": federation.tag("lab-b", serial=4),
        "replayed tag: it is from another": federation.tag("lab-b", federation="other"),
        "another site's tag": federation.tag("lab-a"),
        "site's tag": federation.tag("lab-b", site_key=SOME_DIGEST),
        "covers no images": federation.tag("lab-b", class_counts=(0, 0)),
    }
    with_tensors = {
        "wrong shape": good | {"fc.weight": np.zeros((512, 2), np.float32)},
        "wrong type": good | {"fc.bias": np.zeros(2, np.float64)},
        "is missing": {name: good[name] for name in good.keys() - {conv}},
        "is unexpected": good | {"extra": np.zeros(1, np.float32)},
        "NaN or Inf in fc.bias": good | {"fc.bias": np.float32([np.nan, 0])},
        "NaN or Inf in layer2": good | {f"{conv}.scale": np.full((128, 1, 1, 1), np.inf, "f4")},
        "out of range": good | {"fc.bias": np.float32([3e38, 0])},
        "negative variance": good | {"bn1.running_var": np.full(64, -1000, np.float32)},
    }
    return [
        *((reason, pack(good), {"tag": tag}) for reason, tag in with_tag.items()),
        *((reason, pack(tensors), {}) for reason, tensors in with_tensors.items()),
        ("not a safetensors file", b"\x80\x04junk", {}),
        ("oversize blob", bytes(4_000_000), {}),
        ("another model", pack(good), {"base_model": SOME_DIGEST}),
    ]


def test_no_bad_update_touches_the_model(federation, stage, pretrained, caplog):
    coordinator, honest, hostile = stage(quorum=1)
    folder, cases = federation.folder / "coordinator", bad_updates(federation, hostile)
    # A site that fails is rested. Here it is wanted in every round.
    coordinator._desk.membership.took_part = lambda *_, **__: None

    async def script():
        for number, (reason, data, changes) in enumerate(cases, 1):
            await asyncio.gather(honest.join(), hostile.join())
            mine, theirs = await honest.orders.get(), await hostile.orders.get()
            assert mine.round == theirs.round == number
            with pytest.raises(PeerError, match="which is not open"):
                await hostile.send(theirs, pack(hostile.delta(1000)), round=number - 1)
            await honest.send(mine, pack(honest.delta(1)))
            with pytest.raises(PeerError, match="already answered"):
                await honest.send(mine, pack(honest.delta(1000)))
            with pytest.raises(PeerError, match=reason):
                await hostile.send(theirs, data, **changes)
        await until(lambda: history.rounds_done(folder) == len(cases))

    play(script(), coordinator, honest, hostile)
    weights = final_weights(folder)
    steps_with_momentum = sum(2 - 0.5**step for step in range(len(cases)))
    np.testing.assert_allclose(weights.pop("fc.bias"), [steps_with_momentum, 0], rtol=1e-5)
    assert all(np.array_equal(tensor, pretrained[1][name]) for name, tensor in weights.items())
    assert history.rounds_by_site(folder) == {"lab-a": len(cases)}
    logged = refusals(folder)
    for number, (reason, *_) in enumerate(cases, 1):
        assert any(row[:2] == ("lab-b", number) and reason in row[2] for row in logged)
        assert reason in caplog.text


def test_a_site_without_a_valid_tag_cannot_join(federation, stage):
    coordinator, site, _ = stage()
    site.tag = federation.tag("lab-b")
    with pytest.raises(PeerError, match="another site's tag"):
        play(site.join(), coordinator, site)


def test_a_round_without_a_quorum_changes_nothing_and_is_run_again(federation, stage):
    coordinator, prompt, late = stage(quorum=2, deadline_seconds=2)
    folder = federation.folder / "coordinator"

    async def script():
        await asyncio.gather(prompt.join(), late.join())
        await prompt.send(await prompt.orders.get(), pack(prompt.delta(1000)))
        await late.orders.get()
        for site in (prompt, late):
            await site.send(await site.orders.get(), pack(site.delta(1)))
        await until(lambda: history.rounds_done(folder) == 1)

    play(script(), coordinator, prompt, late)
    assert final_weights(folder)["fc.bias"][0] == 1
    assert ("lab-b", 1, "no update by the deadline") in refusals(folder)


def test_finite_updates_that_break_the_model_are_not_adopted(federation, stage, caplog):
    coordinator, *sites = stage(quorum=2)
    huge = {
        name: np.full_like(tensor, 0 if "running" in name else 6e4)
        for name, tensor in sites[0].weights.items()
    }

    async def script():
        await asyncio.gather(*(site.join() for site in sites))
        for site in sites:
            await site.send(await site.orders.get(), pack(encode(huge)))
        return (await sites[0].orders.get()).round

    assert play(script(), coordinator, *sites) == 1
    assert "break the model" in caplog.text
    assert history.rounds_done(federation.folder / "coordinator") == 0


def test_a_repeat_offender_is_suspended_until_it_is_reinstated(federation, stage):
    coordinator, honest, hostile = stage(defences=True, quorum=1)
    folder, config = federation.folder / "coordinator", federation.folder / "coordinator.toml"
    write_config(config, coordinator._config)

    def command(*words, **options):
        return asyncio.to_thread(fededauth, "coordinator", *words, "-c", config, **options)

    async def script():
        await asyncio.gather(honest.join(), hostile.join())
        for _ in range(3):
            await asyncio.gather(honest.take_turn(0), hostile.take_turn(1000))
        assert await honest.take_turn(0) == 4
        await until(lambda: not honest.orders.empty())
        assert hostile.orders.empty()
        with pytest.raises(PeerError, match="suspended"):
            await hostile.join()
        shown = (await command("conduct")).stdout
        assert "lab-b: suspended\n  round 1: its fc.bias is" in shown
        reason = ("--by", "QA", "--reason", "A test rig was left on")
        assert "not suspended" in (await command("reinstate", "lab-a", *reason, expect=2)).stderr
        await command("reinstate", "lab-b", *reason)
        await honest.join()
        await honest.take_turn(0)
        await asyncio.gather(honest.take_turn(0), hostile.take_turn(0))
        await until(lambda: history.rounds_done(folder) == 6)
        return json.loads((await command("conduct", "--json")).stdout)["sites"][1]

    standing = play(script(), coordinator, honest, hostile)
    assert not standing["suspended"]
    assert [entry["suspicion"] for entry in standing["record"]] == [2.5, 5, 7.5, 0, 0]
    assert "A test rig was left on" in standing["record"][3]["reason"]
    assert history.rounds_by_site(folder) == {"lab-a": 6, "lab-b": 1}
    assert not final_weights(folder)["fc.bias"].any()
