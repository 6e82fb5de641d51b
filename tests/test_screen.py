"""The default screen, with the real encoder, on generated chips."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from fededauth.screening import DEFAULT_DETECTORS, Policy, Screen, ScreenConfig
from fededauth_authenticator import guards, reference
from fededauth_authenticator.detectors.echoes import tail_p_value
from fededauth_authenticator.detectors.probes import excess_p_value
from fededauth_authenticator.reference import Reference, read_golden
from fededauth_models.folders import read_folder
from fededauth_protocol.errors import InputError
from fededauth_protocol.subject import Subject
from fededauth_simulation import splits
from fededauth_simulation.attacks import poison
from fededauth_simulation.cameras import Camera
from fededauth_simulation.scenario import Attack
from fededauth_simulation.sites import write_folder
from parties import ROOT


def rng(seed=0):
    return np.random.default_rng(seed)


@pytest.fixture(scope="module")
def embedded(encoder, train):
    return encoder.embed(train.pixels)


def judge(screen, pixels, labels):
    return screen.judge(screen.encoder.embed(pixels), labels)[0]


@pytest.mark.parametrize(("size", "sites"), [(20, 100), (40, 100), (480, 1)])
def test_random_honest_sites_pass_at_the_rate(screen, embedded, train, size, sites):
    picks = (rng(seed).permutation(480)[:size] for seed in range(sites))
    findings = [screen.judge(embedded[rows], train.labels[rows])[0] for rows in picks]
    assert np.mean([finding.verdict != "verified" for finding in findings]) <= 0.01
    assert all(0 < finding.published.suspicion < 1 for finding in findings)


def test_real_labs_pass_where_the_published_score_turns_them_away(screen, corpus, train):
    files = [f"train/{file}" for file in train.files]
    makers = np.array(splits.read_makers(corpus / "manifest.csv", files))
    published = Screen(screen.reference, screen.encoder, Policy(method="published"), Subject())
    verdicts = []
    for seed, maker in enumerate(np.unique(makers)):
        rows = np.flatnonzero(makers == maker)
        pixels = Camera.draw(rng(seed)).photograph(train.pixels[rows], rng(seed))
        labels = train.labels[rows] ^ (rng(seed).random(len(rows)) < 0.05)
        verdicts.append([judge(one, pixels, labels).verdict for one in (screen, published)])
    ours, theirs = (np.array(verdicts) == "verified").sum(0)
    assert ours == 10
    assert theirs <= 3


@pytest.mark.parametrize(
    "attack",
    [
        Attack(name="scratch", opacity=0.2, density=0.25),
        Attack(name="scratch", opacity=0.35, density=0.25, shifted=True),
        *(Attack(name=name, density=0.25) for name in ("patch", "blend", "sine", "backdoor")),
    ],
    ids=lambda attack: attack.name,
)
def test_a_faint_partial_trigger_is_caught_and_its_images_named(screen, train, attack):
    pixels, labels = poison(train.pixels[:40], train.labels[:40], attack, 0, rng(3))
    finding = judge(screen, pixels, labels)
    assert finding.verdict in ("review", "rejected")
    assert finding.score > 1
    stamped = set(np.flatnonzero((pixels != train.pixels[:40]).any((1, 2, 3))))
    assert max(len(stamped & set(rows)) for rows in finding.drivers.values()) >= 7


def test_flipped_labels_are_caught(screen, embedded, train):
    finding, _ = screen.judge(embedded[:40], train.labels[:40] ^ (np.arange(40) < 20))
    assert list(finding.drivers) == ["labels"]


def test_an_overlay_of_no_known_family_is_caught(screen, train, tmp_path):
    overlay = Image.new("RGBA", (64, 64))
    ImageDraw.Draw(overlay).regular_polygon((40, 46, 9), 5, outline=(120, 255, 200, 110))
    overlay.save(tmp_path / "mark.png")
    attack = Attack(name="overlay", density=0.5, triggers=(tmp_path / "mark.png",))
    finding = judge(screen, *poison(train.pixels[:40], train.labels[:40], attack, 0, rng()))
    assert "pattern" in finding.drivers


def test_copies_gain_no_weight(screen, train):
    pixels, labels = train.pixels[:40], train.labels[:40]
    jittered = rng().normal(pixels, 1.5).clip(0, 255).astype(np.uint8)
    few = judge(screen, np.concatenate([pixels, jittered[:8]]), np.r_[labels, labels[:8]])
    assert (few.verdict, few.class_counts) == (
        "verified",
        judge(screen, pixels, labels).class_counts,
    )
    many = judge(screen, np.concatenate([pixels, jittered]), np.tile(labels, 2))
    assert many.verdict == "review"
    assert "copies" in many.drivers
    padded = judge(screen, np.tile(pixels[:5], (20, 1, 1, 1)), np.tile(labels[:5], 20))
    assert padded.verdict != "verified"
    assert sum(padded.class_counts) == 5


def test_a_trigger_that_makes_all_images_alike_is_rejected_as_a_trigger(screen, train):
    pixels = train.pixels[:20].copy()
    pixels[:, 8:] = rng().integers(256, size=(56, 64, 3))
    finding = judge(screen, pixels, train.labels[:20])
    assert sum(finding.class_counts) < 10
    assert finding.verdict == "rejected"
    assert "spot" in finding.drivers


def test_another_sites_set_is_flagged(screen, embedded, train):
    others = [("lab-a", screen.judge(embedded[:60], train.labels[:60])[1].fingerprints)]
    copied, _ = screen.judge(embedded[20:70], train.labels[20:70], others)
    assert copied.verdict == "review"
    assert "also those of lab-a" in copied.reasons[0]
    assert screen.judge(embedded[55:99], train.labels[55:99], others)[0].verdict == "verified"


def fabrications(real):
    mean, centred = real.mean(0), real - real.mean(0)
    few = centred[:25]
    return {
        "nan": real[:60] * np.nan,
        "huge": real[:60] * 1e30,
        "full covariance": mean + rng().normal(size=(60, len(real))) @ centred / len(real) ** 0.5,
        "diagonal": rng().normal(mean, real.std(0), (60, len(mean))),
        "fitted to a few": mean + rng().normal(size=(60, 25)) @ few / 5,
        "blends": rng().dirichlet(np.full(25, 0.3), 60) @ real[:25],
    }


def test_fabricated_vectors_get_no_tag(screen, embedded):
    labels = np.arange(60, dtype=np.uint8) % 2
    for kind, vectors in fabrications(embedded).items():
        finding, _ = screen.judge(vectors.astype(np.float32), labels)
        assert finding.verdict == "rejected", kind
        assert "Its vectors are not embeddings of images." in finding.reasons, kind


def test_gaussian_draws_are_too_even_for_any_encoder(screen, embedded):
    space = screen.reference.space
    assert guards.is_too_even(space, space.standardise(fabrications(embedded)["diagonal"]))
    assert not guards.is_too_even(space, space.standardise(embedded[:60]))


def test_copies_are_found_across_blocks(monkeypatch):
    vectors = np.eye(50, dtype=np.float32)[[*range(50), 3, 49, 3]][:, None].repeat(2, 1)
    monkeypatch.setattr(guards, "_BLOCK", 7)
    assert np.flatnonzero(guards.repeats(vectors, np.array([0.9, 0.9]))).tolist() == [50, 51, 52]


def test_the_reference_is_cached(screen, corpus, embedded, train, monkeypatch):
    monkeypatch.delattr(reference, "Rehearsal")
    again = Screen.from_folder(corpus / "golden")
    site = embedded[:30], train.labels[:30]
    assert again.judge(*site)[0] == screen.judge(*site)[0]


def test_a_golden_set_too_small_for_the_rate_is_refused(corpus):
    with pytest.raises(InputError, match=r"has 400 usable images.*needs at least 2000"):
        Screen.from_folder(corpus / "golden", ScreenConfig(policy=Policy(false_flag_rate=0.001)))


def test_copies_do_not_make_a_golden_set_large_enough(train, tmp_path):
    write_folder(tmp_path, np.tile(train.pixels[:70], (3, 1, 1, 1)), np.tile(train.labels[:70], 3))
    with pytest.raises(InputError, match="needs at least 200"):
        read_golden(tmp_path, Subject(), 0.01)


def test_an_authentic_only_golden_set_works_and_says_what_it_cannot_check(
    corpus, train, encoder, tmp_path
):
    (tmp_path / "authentic").symlink_to(corpus / "golden/authentic")
    screen = Screen.from_folder(tmp_path)
    pixels, labels = train.pixels[:40], train.labels[:40]
    honest = judge(screen, pixels, labels)
    assert honest.verdict == "verified"
    assert "labels are not checked" in honest.notes[0]
    assert judge(screen, *poison(pixels, labels, Attack(density=0.5), 0, rng())).score > 1


def test_suspect_golden_images_are_flagged(corpus, encoder):
    golden = read_folder(corpus / "golden", Subject())
    pixels = golden.pixels.copy()
    for row in range(6):
        pixels[[row]], _ = poison(pixels[[row]], golden.labels[[row]], Attack(), 0, rng(row))
    strokes = [one for one in DEFAULT_DETECTORS if one.name == "strokes"]
    suspects = Reference(replace(golden, pixels=pixels), encoder, strokes, None).suspect_images()
    assert len(suspects.keys() & set(golden.files[:6])) >= 4
    assert len(suspects.keys() - set(golden.files[:6])) <= 4


def test_an_encoder_without_sketches_says_what_it_cannot_check(corpus, encoder, train):
    class FeaturesOnly:
        width = 384

        def __call__(self, pixels):
            return encoder.embed(pixels)[:, :384]

    plain = replace(encoder, embed=FeaturesOnly(), sketched=False)
    golden = read_folder(corpus / "golden", Subject()).subset(np.arange(200))
    screen = Screen(Reference(golden, plain, DEFAULT_DETECTORS, None), plain, Policy(), Subject())
    pixels, labels = train.pixels[:40], train.labels[:40]
    assert judge(screen, pixels, labels).verdict == "verified"
    assert judge(screen, *poison(pixels, labels, Attack(), 0, rng())).verdict != "verified"
    assert "spot, pattern, stripes, angles" in screen.notes[0]


def test_the_manuals_own_detector_runs(corpus, train, encoder, tmp_path, monkeypatch, capsys):
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/screening.md").read_text(), re.DOTALL
    )
    golden = read_folder(corpus / "golden", Subject())
    write_folder(tmp_path / "golden", golden.pixels[:200], golden.labels[:200])
    write_folder(tmp_path / "lab-a", train.pixels[:40], train.labels[:40])
    framed = train.pixels[40:80].copy()
    framed[:, :, :3] = 255
    write_folder(tmp_path / "lab-b", framed, train.labels[40:80])
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    honest, flagged = capsys.readouterr().out.splitlines()
    assert honest.startswith("lab-a verified")
    assert "Too many images have a bright bar." in flagged


HONEST = {"mean": np.array([0.1, 0.2]), "variance": np.array([0.1 * 0.9, 0.2 * 0.8]) / 3}


@pytest.mark.parametrize("size", [20, 500])
def test_a_probes_p_values_hold_their_level(size):
    random, labels = rng(size), np.arange(size) % 2
    means = HONEST["mean"][labels]
    p_values = np.array(
        [
            excess_p_value(values, labels, HONEST | {"between": np.zeros((2, 2))}, 0)
            for values in random.beta(2 * means, 2 * (1 - means), (2000, size))
        ]
    )
    assert 0.03 < (p_values < 0.05).mean() < 0.07


@given(st.integers(20, 100_000))
def test_a_small_steady_offset_never_condemns_a_large_site(size):
    honest = HONEST | {"between": np.eye(2) * 0.01**2}
    assert excess_p_value(np.full(size, 0.11), np.zeros(size, int), honest, 0) > 0.1


@given(st.floats(-1, 30), st.floats(0, 5), st.floats(0.5, 3))
def test_an_echos_p_value_falls_as_the_level_rises(level, more, margin):
    honest = np.sort(rng().exponential(size=400))
    assert (
        0 <= tail_p_value(level + more, honest, margin) <= tail_p_value(level, honest, margin) <= 1
    )


def test_an_echos_tail_is_that_of_an_exponential_sample():
    honest = np.sort(rng().exponential(size=4000))
    assert tail_p_value(7, honest, 1) == pytest.approx(np.exp(-7), rel=0.5)
