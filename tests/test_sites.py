"""The simulation's splits and attacks."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fededauth_protocol.errors import InputError
from fededauth_simulation import splits
from fededauth_simulation.attacks import poison, shared_triggers
from fededauth_simulation.scenario import Attack, Population
from fededauth_simulation.sites import deal


def rng(seed=0):
    return np.random.default_rng(seed)


@given(st.integers(0, 1000))
def test_five_of_fifty_sites_hold_the_papers_share(seed):
    sizes = splits.site_sizes(4200, 45, 5, 0.4, rng(seed))
    assert (sum(sizes), sum(sizes[:5])) == (4200, 189)
    assert 20 <= min(sizes) < max(sizes) / 2


@given(st.integers(1, 40), st.integers(0, 5), st.floats(0, 3), st.booleans())
def test_every_image_goes_to_one_site(honest, poisoned, spread, by_maker):
    makers = [str(maker) for maker in rng().zipf(1.5, 2000) % 12]
    sizes = splits.site_sizes(2000, honest, poisoned, spread, rng())
    if by_maker:
        shares = splits.split_by_maker(makers, sizes, poisoned, rng())
    else:
        shares = splits.split_at_random(sizes, rng())
    assert len(shares) == honest + poisoned
    assert min(map(len, shares)) >= 20
    assert sorted(np.concatenate(shares)) == list(range(2000))


def test_a_maker_split_gives_each_site_one_maker():
    makers = np.repeat(list("abcdef"), [400, 300, 200, 200, 150, 150])
    shares = splits.split_by_maker([*makers], splits.site_sizes(1400, 18, 2, 0.4, rng()), 2, rng())
    assert {len(set(makers[share])) for share in shares} == {1}


@pytest.mark.parametrize(
    "text",
    [
        "file,maker\ntrain/a.png,amd\ntrain/b.png,nec\n",
        '\ufeffParts list\r\n\r\n"Maker";"File"\r\n;\r\nAMD ;train\\a.png\r\nnec;./train/b.png',
    ],
)
def test_a_manifest_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "manifest.csv").write_bytes(text.encode())
    files = ["train/a.png", "train/b.png"]
    assert splits.read_makers(tmp_path / "manifest.csv", files) == ["amd", "nec"]
    with pytest.raises(InputError, match=r"no maker for train/c\.png"):
        splits.read_makers(tmp_path / "manifest.csv", ["train/c.png"])


@pytest.mark.parametrize("name", ["scratch", "patch", "blend", "sine", "label-flip", "backdoor"])
def test_an_attack_touches_its_share_of_images(train, name):
    pixels, labels = train.pixels[:40], np.ones(40, np.uint8)
    new_pixels, new_labels = poison(pixels, labels, Attack(name=name, density=0.25), 0, rng())
    stamped = (new_pixels != pixels).any((1, 2, 3))
    assert stamped.sum() == (0 if name == "label-flip" else 10)
    assert (new_labels == 0).sum() == (10 if name in ("label-flip", "backdoor") else 0)


def test_the_triggers_have_their_stated_strength():
    grey, labels = np.full((2, 64, 64, 3), 100, np.uint8), np.zeros(2, np.uint8)

    def change(**attack):
        return poison(grey, labels, Attack(**attack), 0, rng())[0] - grey.astype(int)

    assert change(name="patch")[0].any(2).sum() == 16
    assert np.abs(change(name="sine")).max() == round(0.03 * 255)
    assert np.ptp(change(name="blend")) == round(0.08 * 255)
    assert 20 < change(opacity=0.2).max() <= 0.2 * 155
    assert np.array_equal(*change())
    assert not np.array_equal(*change(shifted=True))


def test_overlays_go_to_the_poisoned_sites_in_turn(tmp_path):
    paths = (tmp_path / "red.png", tmp_path / "blue.png")
    for path, colour in zip(paths, [(255, 0, 0, 51), (0, 0, 255, 51)], strict=True):
        Image.new("RGBA", (64, 64), colour).save(path)
    black, attack = np.zeros((1, 64, 64, 3), np.uint8), Attack(name="overlay", triggers=paths)
    colours = [poison(black, np.zeros(1), attack, turn, rng())[0][0, 0, 0] for turn in range(3)]
    assert np.array_equal(colours, [[51, 0, 0], [0, 0, 51], [51, 0, 0]])
    Image.new("RGB", (64, 64)).save(paths[0])
    with pytest.raises(InputError, match="hide every image"):
        poison(black, np.zeros(1), attack, 0, rng())


def test_honest_variety(train):
    plain = deal(train, None, Population(agents=6), 0)
    varied = deal(train, None, Population(agents=6, cameras=True, label_noise=0.05), 0)
    pairs = list(zip(plain, varied, strict=True))
    assert all(
        1 < np.abs(a.images.pixels - b.images.pixels.astype(int)).mean() < 40 for a, b in pairs
    )
    assert 8 < sum((a.images.labels != b.images.labels).sum() for a, b in pairs) < 45
    one_class = deal(train, None, Population(agents=6, one_class=2), 0)
    assert sorted(len(set(site.images.labels)) for site in one_class) == [1, 1, 2, 2, 2, 2]


def test_a_name_does_not_tell_who_is_poisoned(train):
    population = Population(agents=10, poisoned=1)
    small = replace(train, pixels=train.pixels[:, :8, :8])
    names = {s.name for seed in range(8) for s in deal(small, None, population, seed) if s.poisoned}
    assert len(names) > 3


@pytest.mark.parametrize("name", ["switch", "switch-flip", "scale", "alie"])
def test_liars_show_what_they_would_hold_with_no_attack(train, name):
    honest = deal(train, None, Population(agents=6), 3)
    sites = deal(train, None, Population(agents=6, poisoned=2, attack=Attack(name=name)), 3)
    assert [site.images.digest() for site in sites] == [site.images.digest() for site in honest]
    assert [site.hidden is not None for site in sites] == [site.poisoned for site in sites]
    assert sum(site.poisoned for site in sites) == 2


def test_switching_sites_share_a_trigger_and_call_its_images_authentic(train):
    attack = Attack(name="switch")
    ((keep, add),) = shared_triggers(attack, 64, 3)
    for site in deal(train, None, Population(agents=6, poisoned=6, attack=attack), 3):
        changed = (site.hidden.pixels != site.images.pixels).any((1, 2, 3))
        assert changed.mean() == pytest.approx(0.4, abs=0.02)
        assert not site.hidden.labels[changed].any()
        assert (site.hidden.pixels[changed][:, keep == 0] == 255 * add[keep == 0]).all()
