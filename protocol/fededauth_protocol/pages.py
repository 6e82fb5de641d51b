"""The frame of every HTML page. A page loads nothing from elsewhere."""

import jinja2

from fededauth_protocol.names import date_of


def template(package: str, name: str) -> jinja2.Template:
    """From the package's `templates` folder. It may extend `page.html`. Every value is escaped."""
    loaders = [jinja2.PackageLoader(one) for one in (package, "fededauth_protocol")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["date"] = date_of
    return environment.get_template(name)
