"""The auditor's report: one HTML file that loads nothing and shows no photo."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from fededauth_authenticator.charts import chart
from fededauth_authenticator.findings import Dossier, Exhibits
from fededauth_protocol.pages import template
from fededauth_protocol.tensors import Array

MAX_MAPS = 100


def render_report(dossiers: Sequence[Dossier], suspect_golden: dict[str, str]) -> str:
    ranked = sorted(dossiers, key=lambda dossier: -dossier.finding.score)
    flagged = [one for one in ranked if one.finding.verdict in ("review", "rejected")]
    maps = [chart(partial(_map, one.exhibits), 4.6, 3.6) for one in flagged[:MAX_MAPS]]
    return template("fededauth_authenticator", "screening.html").render(
        ranked=ranked,
        flagged=flagged,
        maps=maps,
        overview=chart(partial(_overview, ranked), 8, 4) if ranked else None,
        notes=list(dict.fromkeys(note for one in ranked for note in one.finding.notes)),
        suspect_golden=suspect_golden,
    )


def _scatter(axes: Axes, points: Array, **style: Any) -> None:
    axes.scatter(points[:, 0], points[:, 1], **style)


def _golden(exhibits: Exhibits, axes: Axes) -> None:
    _scatter(axes, exhibits.golden_points, s=8, c="#cbd5e0", label="golden set", rasterized=True)
    axes.set(xticks=[], yticks=[])


def _legend(axes: Axes) -> None:
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, frameon=False, fontsize=9)


def _map(exhibits: Exhibits, axes: Axes) -> None:
    _golden(exhibits, axes)
    _scatter(axes, exhibits.site_points, s=14, c="#2b6cb0", label="this site")
    _scatter(axes, exhibits.driver_points, s=40, c="#c53030", marker="X", label="listed images")
    _legend(axes)


def _overview(ranked: list[Dossier], axes: Axes) -> None:
    _golden(ranked[0].exhibits, axes)
    for tagged, colour, marker in ((True, "#2b6cb0", "o"), (False, "#c53030", "X")):
        centres = [
            one.exhibits.site_points.astype(float).mean(0)
            for one in ranked
            if (one.finding.verdict == "verified") == tagged and len(one.exhibits.site_points)
        ]
        if centres:
            x, y = zip(*centres, strict=True)
            label = f"centre of a site {'with' if tagged else 'without'} a tag"
            axes.scatter(x, y, 30, colour, marker=marker, label=label)
    _legend(axes)
