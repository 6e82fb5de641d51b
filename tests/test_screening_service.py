"""A real agent and a real authenticator on a real broker."""

import asyncio
import json
import time
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from fededauth_agent.config import AgentConfig
from fededauth_agent.daemon import Agent
from fededauth_agent.jobs import Pace
from fededauth_agent.ledger import Ledger
from fededauth_authenticator import review
from fededauth_authenticator.config import AuthenticatorConfig
from fededauth_authenticator.daemon import Authenticator
from fededauth_authenticator.ledger import read_findings
from fededauth_authenticator.review import Approval
from fededauth_broker.station import Station
from fededauth_models.folders import read_folder
from fededauth_models.runtime import OnnxModel
from fededauth_protocol.auditing import read_log, verify
from fededauth_protocol.enrolment import make_request
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import write_config
from fededauth_protocol.lists import TagList
from fededauth_protocol.messages import Decision, Status, Submission
from fededauth_protocol.signed import Signed
from fededauth_protocol.state import query
from fededauth_protocol.subject import Subject
from fededauth_protocol.tags import Refusal, verify_tag
from fededauth_protocol.tensors import pack
from fededauth_simulation.attacks import poison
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
    return AgentConfig(state=state, images=state / "images", broker=broker)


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
        first = agent.screening.held_tag()[1]
        await until(lambda: (held := agent.screening.held_tag()) and held[1] != first)
        return first, agent.screening.held_tag()[1]

    first, second = play(script(), Authenticator(replace(settings, tag_days=8 / 86400)), agent)
    assert first.issued + 6 <= second.issued < first.expires


def test_a_new_encoder_needs_the_labs_approval(federation, settings, site, encoder):
    ledger = Ledger(site.state)
    ledger.add_embeddings(SOME_DIGEST, SOME_DIGEST, b"")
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
    refusal = decision.document.verify(federation.trust.authenticators[0], Refusal)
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
        federation.trust.authenticators[0], Approval
    )
    assert (approval.site, approval.auditor, approval.dataset) == ("lab-a", "QA desk", tag.dataset)
    assert "approve lab-a" in (tmp_path / "review.html").read_text()
    agent = ("--config", write_config(tmp_path / "agent.toml", site))
    named = fededauth("agent", "images", *agent, "--dataset", tag.dataset[7:19], 0).stdout
    assert named == f"0 {('authentic', 'counterfeit')[train.labels[0]]}/00000.png\n"


def test_only_new_photos_are_embedded_and_they_cannot_hide_among_the_old(
    federation, settings, site, train, monkeypatch
):
    write_folder(site.images, train.pixels[:300], train.labels[:300])
    agent, embedded, run = Agent(replace(site, rescan_hours=1 / 3600)), [], OnnxModel.__call__
    monkeypatch.setattr(OnnxModel, "__call__", lambda m, p: embedded.append(len(p)) or run(m, p))

    def add(name, pixels, labels):
        write_folder(site.state / name, pixels, labels)
        for folder in ("authentic", "counterfeit"):
            (site.state / name / folder).rename(site.images / folder / name)

    async def script():
        await agent.screening.tagged.wait()
        embedded.clear()
        add("good", train.pixels[300:320], train.labels[300:320])
        await until(lambda: sum(agent.screening.held_tag()[1].class_counts) > 300)
        assert sum(embedded) == 20
        add("flipped", train.pixels[320:344], 1 - train.labels[320:344])
        await until(lambda: agent.screening.problem)
        return agent.screening.held_tag()[1]

    tag = play(script(), Authenticator(settings), agent)
    assert read_findings(settings.state)["lab-a"].reasons[0].startswith("Among its new images")
    assert sum(tag.class_counts) <= 320
    assert (site.state / "blobs" / tag.dataset.removeprefix("sha256:")).exists()


def test_a_revoked_tag_is_listed_and_only_an_auditor_ends_the_hold(federation, settings, site):
    coordinator = federation.party("coordinator")
    (coordinator.folder / "spool").mkdir()
    station = Station(
        coordinator, settings.broker, settings.monitoring, None, lambda: Status(""), list
    )

    async def script():
        await Agent(site).run("verdict")
        serial = tag_of(federation, site).serial
        review.revoke(settings, "lab-a", "QA desk", "Its photos were not its own")
        await until(lambda: (held := coordinator.held(TagList, "authenticator")) and held.revoked)
        assert coordinator.held(TagList, "authenticator").revoked == {"lab-a": serial}
        await Agent(site).run("verdict")
        assert read_findings(settings.state)["lab-a"].reasons == ("Its earlier tags were revoked.",)
        review.approve(settings, "lab-a", serial + 1, "QA desk", "They were, after all")
        await Agent(site).run("verdict")
        assert tag_of(federation, site).serial == serial + 2

    play(script(), Authenticator(settings), station)
    kinds = [
        type(entry.event).__name__
        for entry, _ in read_log(settings.state / "audit.jsonl", "authenticator", federation.trust)
    ]
    assert " ".join(kinds) == (
        "TermsSet TagListIssued Decided TagsRevoked TagListIssued Decided Approved Decided"
    )


def test_a_new_golden_set_and_new_keys_each_bring_a_new_tag(federation, settings, site, golden):
    play(Agent(site).run("verdict"), Authenticator(settings))
    first = tag_of(federation, site)
    write_folder(site.state / "golden", golden.pixels[:-2], golden.labels[:-2])
    agent = Agent(site)

    async def script():
        await until(lambda: agent.screening.held_tag()[1].golden_set != first.golden_set)
        request = make_request(settings.state, "authenticator", rotate=True)
        with federation.register() as register:
            register.admit(request.identity, request.verify().handover)
        await asyncio.sleep(1)
        agent.screening.recheck.set()
        await until(lambda: (held := agent.screening.held_tag()) and held[1].serial == 3)
        return request.identity

    new = play(script(), Authenticator(replace(settings, golden=site.state / "golden")), agent)
    assert federation.party("lab-a").trust.authenticators[0] == new
    assert verify(settings.state).entries


def test_a_share_of_the_cpu_means_rests_in_proportion(monkeypatch):
    rests = []
    pace = Pace(0.25, SimpleNamespace(wait=rests.append))
    monkeypatch.setattr(time, "monotonic", lambda: pace._since + 2)
    pace()
    assert rests == [pytest.approx(6)]
