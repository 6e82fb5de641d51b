"""Short versions of the benchmarks in benchmarks/robustness."""

import pytest

import faults
from fededauth_simulation.demo import generate_corpus
from fuzz import fuzz
from parsers import targets


def test_a_fault_of_each_kind_changes_no_model(tmp_path, encoder):
    generate_corpus(tmp_path / "corpus", faults.CORPUS, seed=7)
    survived = faults.run(tmp_path, tmp_path / "corpus", [*faults.KINDS], seed=1, rounds=16)
    assert survived.keys() == set(faults.KINDS)


@pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin", "ignore:::PIL.Image")
def test_parsers_raise_only_our_own_errors(tmp_path):
    for name, target in targets(tmp_path).items():
        assert fuzz(target, 400, seed=1).accepted < 400, f"{name} refuses nothing"
