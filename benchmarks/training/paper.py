"""The paper's tables: each rule, clean and poisoned, with every site in every round."""

from cells import HERE, Cells, table

PUBLISHED = {
    "fedavg-clean": "94.47",
    "fedavg-poisoned": "93.01",
    "fedavg-screened": "94.17, 93.25, 95.11, 94.17, 0.983",
    "trimmed-mean-clean": "93.33",
    "trimmed-mean-poisoned": "92.18",
    "krum-clean": "83.42",
    "krum-poisoned": "78.73",
}
CONDITIONS = {
    "clean": ["--no-screening"],
    "poisoned": ["--no-screening", "--poisoned", "5"],
    "screened": ["--poisoned", "5"],
}


def main() -> None:
    recipe = ["--config", str(HERE / "paper.toml"), "--no-alone"]
    runs = {
        f"{rule}-{condition}": [*recipe, "--aggregation", rule, *options]
        for rule in ("fedavg", "trimmed-mean", "krum")
        for condition, options in CONDITIONS.items()
    }
    rows: list[list[object]] = []
    for name, run in Cells("paper", __doc__).run(runs, timed=False).items():
        test = run.test
        assert test, run.notes
        shares = (test.accuracy, test.precision, test.recall, test.f1)
        ours = ", ".join([*(f"{100 * share:.1f}" for share in shares), f"{test.auc:.3f}"])
        rows.append([name, ours, PUBLISHED.get(name, "")])
    table(["Cell", "Accuracy, precision, recall, F1, AUC", "Published"], rows)


if __name__ == "__main__":
    main()
