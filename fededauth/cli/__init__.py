"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import io
import signal
import sys

import typer

from fededauth.cli import daemons, enrolment, screening, simulation, training
from fededauth_protocol.errors import FedEDAuthError
from fededauth_protocol.logs import start_logging

app = typer.Typer(
    help="Train one counterfeit-IC detector across labs that share no photos.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(simulation.demo)
app.command()(simulation.simulate)
app.command()(screening.screen)
daemons.authenticator.command()(screening.review)
daemons.authenticator.command()(screening.approve)
daemons.agent.command()(screening.images)
daemons.agent.command()(training.gain)
daemons.coordinator.command()(training.conduct)
daemons.coordinator.command()(training.reinstate)
app.add_typer(enrolment.keys, name="keys")
app.add_typer(enrolment.federation, name="federation")
app.add_typer(daemons.agent, name="agent")
app.add_typer(daemons.authenticator, name="authenticator")
app.add_typer(daemons.coordinator, name="coordinator")
app.add_typer(daemons.broker, name="broker")


def main() -> None:
    start_logging(timestamps=False)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the terminal's charset.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Both unwind like Ctrl-C. A shell starts background jobs with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="fededauth")
    except (FedEDAuthError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, FedEDAuthError) else 1)
