"""The `run` command of each role, and `dashboard`."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fededauth.cli.options import Config
from fededauth.settings import given, settings_from
from fededauth_protocol.errors import require_extra
from fededauth_protocol.logs import start_logging

if TYPE_CHECKING:
    from fededauth_broker.monitoring import MonitoringSettings

agent = typer.Typer(help="A site's daemon.", no_args_is_help=True)
authenticator = typer.Typer(help="Screens sites and signs their tags.", no_args_is_help=True)
coordinator = typer.Typer(help="Runs rounds and signs the release.", no_args_is_help=True)
broker = typer.Typer(help="Mosquitto, with mutual TLS and access rules.", no_args_is_help=True)


@agent.command("run")
def run_agent(
    config: Config = Path("agent.toml"),
    until: Annotated[
        Literal["verdict", "release"] | None, typer.Option(help="Stop on getting this.")
    ] = None,
) -> None:
    """Get a tag for the site's images, and train when chosen."""
    from fededauth_agent.config import AgentConfig
    from fededauth_agent.daemon import Agent
    from fededauth_agent.workbench import Workbench
    from fededauth_protocol.files import read_config

    settings = read_config(config, AgentConfig)
    _serve(settings.monitoring, lambda: Agent(settings, Workbench(settings, apart=True)).run(until))


@authenticator.command("run")
def run_authenticator(config: Config = Path("authenticator.toml")) -> None:
    """Hand out the encoder, and answer each site with a tag or a refusal."""
    require_extra("authenticator", "The authenticator")
    from fededauth_authenticator.config import AuthenticatorConfig
    from fededauth_protocol.files import read_config

    settings = read_config(config, AuthenticatorConfig)
    from fededauth_authenticator.daemon import Authenticator

    _serve(settings.monitoring, lambda: Authenticator(settings).run())


@coordinator.command("run")
def run_coordinator(
    config: Config = Path("coordinator.toml"),
    until: Annotated[Literal["release"] | None, typer.Option(help="Stop on delivering it.")] = None,
) -> None:
    """Train, sign a release, and train again when sites bring new photos."""
    require_extra("coordinator", "The coordinator")
    from fededauth_coordinator.config import CoordinatorConfig
    from fededauth_protocol.files import read_config

    settings = read_config(config, CoordinatorConfig)
    from fededauth_coordinator.daemon import Coordinator
    from fededauth_coordinator.dashboard.server import beside_the_coordinator

    async def serve(daemon: Coordinator) -> None:
        with beside_the_coordinator(settings):
            await daemon.run(until)

    _serve(settings.monitoring, lambda: serve(Coordinator(settings)))


@broker.command("run")
def run_broker(config: Config = Path("broker.toml")) -> None:
    """Write a Mosquitto config, and run it."""
    from fededauth_broker.server import BrokerConfig, serve
    from fededauth_protocol.files import read_config

    settings = read_config(config, BrokerConfig)
    _serve(settings.monitoring, lambda: serve(settings))


def dashboard(
    folder: Annotated[Path, typer.Argument(help="A run, or a coordinator's state folder.")],
    host: Annotated[
        str | None, typer.Option(help="The page has no login.  [default: 127.0.0.1]")
    ] = None,
    port: Annotated[int, typer.Option(help="By default, any free one.")] = 0,
) -> None:
    """Serve the read-only page of sites, rounds and releases, whether or not the run goes on."""
    from fededauth_coordinator.config import DashboardSettings
    from fededauth_coordinator.dashboard.server import Dashboard

    settings = settings_from(DashboardSettings, given(host=host, port=port))
    with Dashboard(folder, settings) as server, suppress(KeyboardInterrupt):
        print(f"The dashboard is at {server.url}. Ctrl-C stops it.", flush=True)
        server.serve_forever()


def _serve(monitoring: MonitoringSettings, start: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """For a daemon, being told to stop is success."""
    from fededauth_broker.tasks import run

    start_logging(monitoring.log_format)
    with suppress(KeyboardInterrupt):
        run(start())
