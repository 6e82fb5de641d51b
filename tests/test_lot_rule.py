import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fededauth_agent.inspection.findings import Counts
from fededauth_agent.inspection.grouping import group
from fededauth_agent.inspection.rule import judge_lot, limits_for, statement, unusual
from fededauth_protocol.release import Share

FLAG_RATE = Share.of(2, 97)
ORDER = ("no-indication", "review", "suspect")


def verdict(parts, suspect=0, review=0, unassessed=0):
    counts = Counts(parts - suspect - review, review, suspect, unassessed, 0, parts)
    return judge_lot(counts, limits_for(parts, parts, FLAG_RATE))


@given(st.integers(0, 3000), st.floats(0.5, 30), st.floats(1, 500), st.floats(1e-4, 0.5))
def test_the_tail_is_the_beta_binomials(trials, alpha, beta, chance):
    least, tail = unusual(trials, alpha, beta, chance), stats.betabinom(trials, alpha, beta).sf
    assert tail(least - 1) <= chance * 1.001
    assert tail(least - 2) > chance * 0.999


@given(st.integers(0, 200), st.integers(1, 200))
def test_a_share_has_wilsons_interval(count, more):
    share = Share.of(count, count + more)
    expected = stats.binomtest(count, count + more).proportion_ci(method="wilson")
    assert (share.low, share.high) == pytest.approx(tuple(expected), abs=1e-4)


@given(st.integers(1, 5000), st.floats(0, 1), st.floats(0, 1))
def test_a_worse_part_never_improves_the_verdict(parts, flagged, strong):
    review = int((parts - 1) * flagged**4)
    review -= (suspect := int(review * strong))
    before = ORDER.index(verdict(parts, suspect, review))
    assert before >= (suspect > 0)
    assert ORDER.index(verdict(parts, suspect + 1, review)) >= before
    assert ORDER.index(verdict(parts, suspect, review + 1)) >= before


@pytest.mark.parametrize("parts", [20, 119, 5000])
def test_sound_lots_of_any_size_are_seldom_suspect_and_tainted_ones_are(parts):
    random = np.random.default_rng(0)

    def lots(counterfeits):
        sound = random.multinomial(parts - counterfeits, [0.001, 0.03, 0.969], 200)
        fakes = random.multinomial(counterfeits, [0.6, 0.33, 0.07], 200)
        return np.array([verdict(parts, *counts[:2]) for counts in (sound + fakes).tolist()])

    assert (lots(0) == "suspect").mean() <= 0.02
    assert (lots(max(6, parts // 10)) == "suspect").mean() >= 0.95


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"parts": 1}, "no-indication"),
        ({"parts": 1, "review": 1}, "review"),
        ({"parts": 1, "suspect": 1}, "suspect"),
        ({"parts": 5, "review": 1}, "review"),
        ({"parts": 119, "review": 3}, "no-indication"),
        ({"parts": 119, "suspect": 1}, "review"),
        ({"parts": 119, "review": 60}, "suspect"),
        ({"parts": 117, "unassessed": 2}, "no-indication"),
        ({"parts": 100, "unassessed": 19}, "cannot-assess"),
        ({"parts": 10, "suspect": 5, "unassessed": 100}, "suspect"),
        ({"parts": 0, "unassessed": 3}, "cannot-assess"),
        ({"parts": 0}, "cannot-assess"),
    ],
)
def test_verdicts(counts, expected):
    assert verdict(**counts) == expected


def test_the_statement_names_what_was_left_out():
    said = statement("no-indication", Counts(115, 2, 0, 2, 1, 117), 1, 5000)
    assert "2 of the parts could not be assessed, and 1 of the files was skipped" in said
    assert "for review: 2" in said
    assert "120 of the lot's 5,000 parts" in said


def test_views_are_grouped_only_where_names_say_so():
    together = {
        "u7": ["u7 (Bottom).JPG", "u7-view2.png", "u7_top.jpg", "u7_top_view.jpg"],
        "tray/u7": ["tray/u7/side_a.jpg", "tray/u7/top.jpg", "tray/u7_leads.jpg"],
    }
    apart = ["IMG_1.jpg", "IMG_2.jpg", "top_01.jpg", "top_02.jpg", "laptop.jpg", "lap.jpg"]
    apart += [f"many/view_{number:02}.jpg" for number in range(30)]
    files = sorted([*apart, *together["u7"], *together["tray/u7"]])
    assert dict(group(files, "name")) == together | {file: [file] for file in apart}
    assert len(dict(group(files, "file"))) == len(files)
    assert dict(group(["a/1.jpg", "a/2.jpg", "b.jpg"], "folder")) == {
        "a": ["a/1.jpg", "a/2.jpg"],
        "b.jpg": ["b.jpg"],
    }
