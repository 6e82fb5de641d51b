"""Our rules beside Flower's, on the same inputs. Needs flwr; exits 1 if they differ."""

import sys

import numpy as np
from flwr.server.strategy import aggregate as flower

from fededauth_coordinator import rules


def differences(count: int, hostile: int, random: np.random.Generator) -> dict[str, float]:
    stacks = [
        random.normal(size=(count, *shape)).astype(np.float32) for shape in ((8, 4, 3, 3), (8,))
    ]
    for stack in stacks:
        stack[:hostile] += 5
    sizes = random.integers(20, 200, count).tolist()
    updates = [([stack[row] for stack in stacks], size) for row, size in enumerate(sizes)]
    mean = rules.weighted_mean((enumerate(tensors) for tensors, _ in updates), sizes)
    pairs = {
        "fedavg": (mean.values(), flower.aggregate(updates)),
        "median": ([rules.median(one) for one in stacks], flower.aggregate_median(updates)),
        "trimmed-mean": (
            [rules.trimmed_mean(one, hostile) for one in stacks],
            flower.aggregate_trimmed_avg(updates, (hostile + 0.5) / count),
        ),
        "krum": (
            updates[rules.krum(stacks, hostile)][0],
            flower.aggregate_krum(updates, hostile, to_keep=0),
        ),
    }
    return {
        rule: max(float(np.abs(ours - theirs).max()) for ours, theirs in zip(*pair, strict=True))
        for rule, pair in pairs.items()
    }


def main() -> None:
    random = np.random.default_rng(0)
    trials = [differences(*size, random) for size in ((7, 2), (10, 2), (50, 5)) for _ in range(100)]
    worst = {rule: max(trial[rule] for trial in trials) for rule in trials[0]}
    for rule, difference in worst.items():
        print(f"{rule}: the largest difference in {len(trials)} trials is {difference:.1e}")
    sys.exit(max(worst.values()) > 1e-5)


if __name__ == "__main__":
    main()
