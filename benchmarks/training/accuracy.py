"""Accuracy and cost of whole runs: 50 agents, 5 poisoned, through the broker, on three seeds."""

from cells import HERE, Cells, table

SETTINGS = {
    "default": [],
    "maker": ["--split", "maker"],
    "long": ["--config", str(HERE / "long.toml")],
}


def main() -> None:
    runs = {
        f"{name}-{seed}": ["--poisoned", "5", "--seed", str(seed), *options]
        for name, options in SETTINGS.items()
        for seed in range(3)
    }
    rows: list[list[object]] = []
    for name, run in Cells("accuracy", __doc__).run(runs, timed=True).items():
        assert run.test, run.notes
        assert run.alone
        cost, honest = run.cost, [site for site in run.sites if not site.poisoned]
        rows.append(
            [
                name,
                f"{run.test.accuracy:.1%}, {run.test.auc:.3f}, {run.test.log_loss:.3f}",
                f"{run.alone.test.accuracy:.1%}",
                f"{cost.wall_s:.0f}, {cost.cpu_s:.0f}",
                f"{cost.coordinator_cpu_s / cost.cpu_s:.0%}",
                f"{(cost.bytes_up + cost.bytes_down) / cost.participations / 1e6:.1f}",
                f"{sum(site.kept_out for site in honest)}, "
                f"{sum(site.kept_out for site in run.sites if site.poisoned)}",
            ]
        )
    header = ["Run", "Accuracy, AUC, log-loss", "A site alone", "Seconds: wall, CPU"]
    table([*header, "Coordinator's CPU", "MB a participation", "Kept out: honest, poisoned"], rows)


if __name__ == "__main__":
    main()
