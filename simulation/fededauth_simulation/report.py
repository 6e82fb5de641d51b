"""A run's report: one HTML file that loads nothing."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import confusion_matrix, roc_curve

from fededauth_authenticator.charts import chart
from fededauth_models.detector import THRESHOLD
from fededauth_models.folders import Labels
from fededauth_protocol.pages import template
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.summary import SiteSummary, Summary

_HONEST, _POISONED = "#2b6cb0", "#c53030"


def render_report(
    scenario: Scenario, summary: Summary, labels: Labels, scores: np.ndarray | None
) -> str:
    ranked = sorted(summary.sites, key=lambda site: -site.score)
    charts = {"suspicion": chart(lambda axes: _suspicion(axes, ranked), 10, 3.4)}
    if scores is not None:
        charts |= {
            "learning": chart(lambda axes: _learning(axes, summary), 3.6, 3.2),
            "roc": chart(lambda axes: _roc(axes, labels, scores), 3.6, 3.2),
            "confusion": chart(
                lambda axes: _confusion(axes, labels, scores, scenario.subject.classes), 3.6, 3.2
            ),
        }
    page = template("fededauth_simulation", "run.html")
    return page.render(scenario=scenario, summary=summary, ranked=ranked, charts=charts)


def _suspicion(axes: Axes, ranked: list[SiteSummary]) -> None:
    for poisoned, colour, marker in ((True, _POISONED, "X"), (False, _HONEST, "o")):
        points = [(i, site.score) for i, site in enumerate(ranked, 1) if site.poisoned == poisoned]
        if points:
            ranks, scores = zip(*points, strict=True)
            label = "poisoned by the simulation" if poisoned else "not poisoned by it"
            axes.vlines(ranks, 0, scores, colour, alpha=0.35)
            axes.scatter(ranks, scores, color=colour, marker=marker, label=label)
    axes.axhline(1, color="black", linestyle="--", linewidth=1, label="cut-off")
    axes.set_yscale("symlog", linthresh=1)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    top = 1.5 * max(1, ranked[0].score)
    axes.set(xlabel="Sites, most suspect first", ylabel="Suspicion score", ylim=(0, top))
    axes.legend(frameon=False)


def _learning(axes: Axes, summary: Summary) -> None:
    rounds, curve = list(summary.learning_curve), summary.learning_curve.values()
    axes.plot(rounds, [point.accuracy for point in curve], "o-", color=_HONEST, label="accuracy")
    axes.plot(rounds, [point.auc for point in curve], "s-", color="#718096", label="AUC")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Round", title="Learning curve (validation)")
    axes.legend(frameon=False, loc="lower right")


def _roc(axes: Axes, labels: Labels, scores: np.ndarray) -> None:
    axes.plot(*roc_curve(labels, scores)[:2], color=_HONEST)
    axes.plot([0, 1], [0, 1], ":", color="#718096")
    axes.set(xlabel="Authentic parts flagged", ylabel="Counterfeits caught", title="ROC (test)")


def _confusion(axes: Axes, labels: Labels, scores: np.ndarray, classes: tuple[str, str]) -> None:
    counts = confusion_matrix(labels, scores >= THRESHOLD, labels=[0, 1])
    axes.pcolormesh([-0.5, 0.5, 1.5], [-0.5, 0.5, 1.5], counts, cmap="Blues", vmin=0)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if count > counts.max() / 2 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=colour, size=14)
    axes.set_xticks([0, 1], classes)
    axes.set_yticks([0, 1], classes, rotation=90, va="center")
    axes.invert_yaxis()
    axes.set(xlabel="Called", ylabel="Labelled", title="Confusion matrix (test)")
