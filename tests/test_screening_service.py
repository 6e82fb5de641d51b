"""A real agent and a real authenticator on a real broker."""

import asyncio
import json
import time

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from fededauth_agent.config import AgentConfig
from fededauth_agent.daemon import Agent
from fededauth_agent.ledger import Ledger
from fededauth_authenticator.config import AuthenticatorConfig
from fededauth_authenticator.daemon import Authenticator
from fededauth_authenticator.ledger import read_findings
from fededauth_authenticator.review import Approval
from fededauth_models.folders import read_folder
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.messages import Decision, Submission
from fededauth_protocol.signed import Signed
from fededauth_protocol.state import query
from fededauth_protocol.subject import Subject
from fededauth_protocol.tags import Refusal, verify_tag
from fededauth_protocol.tensors import pack
from fededauth_simulation.attacks import poison
from fededauth_simulation.layout import write_config
from fededauth_simulation.scenario import Attack
from fededauth_simulation.sites import write_folder
from parties import SOME_DIGEST, fededauth, play, until


@pytest.fixture
def settings(federation, broker, corpus, screen):
    return AuthenticatorConfig(
        **federation.paths("authenticator", broker), golden=corpus / "golden"
    )


@pytest.fixture
def site(federation, broker, train):
    state = federation.folder / "lab-a"
    write_folder(state / "images", train.pixels[:40], train.labels[:40])
    trust = federation.folder / "trust.json"
    return AgentConfig(state=state, trust=trust, images=state / "images", broker=broker)


def tag_of(federation, config):
    ledger = Ledger(config.state)
    signed = ledger.latest_tag()
    ledger.close()
    return verify_tag(signed, federation.trust, federation.identities["lab-a"], time.time())


def test_a_tag_binds_what_was_screened_and_is_kept(
    federation, settings, site, train, encoder, screen
):
    authenticator = Authenticator(settings)

    async def script():
        await Agent(site).run("verdict")
        first = tag_of(federation, site)
        again = Agent(site)
        await again.run("verdict")
        assert again.endpoint.link.bytes_sent < 20_000
        assert again.endpoint.link.bytes_received < 20_000
        assert tag_of(federation, site) == first
        write_folder(site.images, train.pixels[:50], train.labels[:50])
        await Agent(site).run("verdict")
        return first, tag_of(federation, site)

    first, second = play(script(), authenticator)
    assert first.class_counts == tuple(np.bincount(train.labels[:40]))
    assert (first.encoder, first.policy) == (encoder.digest, screen.policy_digest)
    assert first.golden_set == read_folder(settings.golden, Subject()).digest()
    assert second.dataset == read_folder(site.images, Subject()).digest() != first.dataset
    assert second.serial > first.serial


def test_a_tag_is_renewed_before_it_runs_out(settings, site):
    agent = Agent(site)

    async def script():
        await agent.screening.tagged.wait()
        first = agent.screening.valid_tag()[1]
        await until(lambda: (held := agent.screening.valid_tag()) and held[1] != first)
        return first, agent.screening.valid_tag()[1]

    first, second = play(script(), Authenticator(replace(settings, tag_days=16 / 86400)), agent)
    assert first.issued + 12 <= second.issued < first.expires


def test_a_new_encoder_needs_the_labs_approval(federation, settings, site, encoder):
    ledger = Ledger(site.state)
    ledger.pin_encoder(SOME_DIGEST)
    ledger.close()

    async def script():
        with pytest.raises(InputError, match=f'approved_encoder = "{encoder.digest}"'):
            await Agent(site).run("verdict")
        assert not read_findings(settings.state)
        await Agent(replace(site, approved_encoder=encoder.digest)).run("verdict")

    play(script(), Authenticator(settings))
    assert tag_of(federation, site).encoder == encoder.digest


def test_bad_submissions_are_refused_and_others_go_on(federation, broker, settings, encoder, train):
    hostile = federation.endpoint("lab-b", broker)
    pixels, labels = poison(
        train.pixels[:40], train.labels[:40], Attack(), 0, np.random.default_rng(0)
    )
    good = {"embeddings": encoder.embed(pixels), "labels": labels}

    async def submit(data, encoder_digest=encoder.digest):
        with hostile.blobs.offer(data) as offer:
            submission = Submission(SOME_DIGEST, encoder_digest, offer.to("authenticator"))
            return await hostile.ask("authenticator", submission, Decision)

    async def script():
        for reason, data in {
            "NaN or Inf": pack(good | {"embeddings": good["embeddings"] + np.inf}),
            "wrong shape": pack(good | {"labels": labels[1:]}),
            "not one of the classes": pack(good | {"labels": labels + 7}),
            "missing": pack({}),
            "not a safetensors": b"junk",
        }.items():
            with pytest.raises(PeerError, match=reason):
                await submit(data)
        with pytest.raises(PeerError, match="another encoder"):
            await submit(pack(good), SOME_DIGEST)
        return await submit(pack(good))

    decision = play(script(), Authenticator(settings), hostile)
    refusal = decision.document.verify(federation.trust.authenticator, Refusal)
    assert (decision.verified, refusal.verdict) == (False, "rejected")
    assert refusal.reason == "The images did not pass screening."
    with pytest.raises(PeerError, match="not a tag"):
        verify_tag(decision.document, federation.trust, federation.identities["lab-b"], 0)


def test_resubmission_is_limited(federation, broker, settings, encoder, train):
    prober = federation.endpoint("lab-b", broker)

    async def submit(start):
        rows = slice(start, start + 25)
        data = pack({"embeddings": encoder.embed(train.pixels[rows]), "labels": train.labels[rows]})
        with prober.blobs.offer(data) as offer:
            submission = Submission(SOME_DIGEST, encoder.digest, offer.to("authenticator"))
            return await prober.ask("authenticator", submission, Decision)

    async def script():
        answers = await asyncio.gather(*map(submit, range(4)), return_exceptions=True)
        judged = [start for start, one in enumerate(answers) if isinstance(one, Decision)]
        assert (await submit(judged[0])).verified
        return [str(one) for one in answers if isinstance(one, PeerError)]

    denials = play(script(), Authenticator(replace(settings, attempts_per_week=2)), prober)
    assert len(denials) == 2
    assert "too many attempts" in denials[0]


def test_an_auditor_reviews_and_approves(federation, settings, site, train, tmp_path, caplog):
    twin = replace(site, state=federation.folder / "lab-b")
    config = ("--config", write_config(tmp_path / "authenticator.toml", settings))
    approve = (
        "authenticator",
        "approve",
        *config,
        "--auditor",
        "QA desk",
        "--reason",
        "Merged lab",
    )

    async def command(*arguments, **options):
        return await asyncio.to_thread(fededauth, *arguments, **options)

    async def script():
        await Agent(twin).run("verdict")
        await Agent(site).run("verdict")
        report = ("--report", tmp_path / "review.html")
        review = await command("authenticator", "review", *config, *report, "--json")
        (entry,) = (one for one in json.loads(review.stdout)["sites"] if one["site"] == "lab-a")
        assert (entry["verdict"], entry["decision"]) == ("review", 2)
        for name, decision, message in (("lab-a", 1, "is 2, not 1"), ("lab-b", 1, "is verified")):
            assert (
                message in (await command(*approve, name, "--decision", decision, expect=2)).stderr
            )
        await command(*approve, "lab-a", "--decision", 2)
        await Agent(site).run("verdict")
        assert "Approved by QA desk: Merged lab" in read_findings(settings.state)["lab-a"].reasons
        tag = tag_of(federation, site)
        write_folder(site.images, train.pixels[:41], train.labels[:41])
        await Agent(site).run("verdict")
        return entry, tag

    entry, tag = play(script(), Authenticator(settings))
    assert tag.dataset == entry["dataset"]
    assert read_findings(settings.state)["lab-a"].verdict == "review"
    refusals = [record.message for record in caplog.records if "was refused" in record.message]
    assert refusals
    assert "lab-b" not in "".join(refusals)
    ((text,),) = query(settings.state, "SELECT approval FROM approvals")
    approval = msgspec.json.decode(text, type=Signed).verify(
        federation.trust.authenticator, Approval
    )
    assert (approval.site, approval.auditor, approval.dataset) == ("lab-a", "QA desk", tag.dataset)
    assert "approve lab-a" in (tmp_path / "review.html").read_text()
    agent = ("--config", write_config(tmp_path / "agent.toml", site))
    named = fededauth("agent", "images", *agent, "--dataset", tag.dataset[7:19], 0).stdout
    assert named == f"0 {('authentic', 'counterfeit')[train.labels[0]]}/00000.png\n"
