"""The frame of a self-contained HTML report."""

import base64
import io
from collections.abc import Callable

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def environment(*loaders: jinja2.BaseLoader) -> jinja2.Environment:
    """Templates may extend `page.html`. Every value is escaped."""
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader([*loaders, jinja2.PackageLoader("fededauth_authenticator")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )


def chart(draw: Callable[[Axes], None], width: float, height: float) -> str:
    """A chart of this many inches, as a data URL."""
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    draw(axes)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
