"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import io
import logging
import sqlite3
import sys

import typer

from fededauth.cli import (
    daemons,
    enrolment,
    federation,
    inspection,
    operations,
    screening,
    simulation,
    training,
)
from fededauth_protocol.errors import FedEDAuthError, explain
from fededauth_protocol.logs import start_logging
from fededauth_protocol.signals import stop_as_on_ctrl_c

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
app.command()(inspection.inspect)
app.command()(daemons.dashboard)
daemons.authenticator.command()(screening.review)
daemons.authenticator.command()(screening.approve)
daemons.agent.command()(screening.images)
daemons.agent.command()(training.gain)
daemons.coordinator.command()(training.conduct)
daemons.coordinator.command()(training.reinstate)
daemons.coordinator.command()(training.train)
daemons.coordinator.command()(training.influence)
daemons.authenticator.command()(screening.revoke)
daemons.agent.command()(screening.preview)
for command in (operations.status, operations.doctor, operations.backup, operations.restore):
    app.command()(command)
app.add_typer(inspection.data, name="data")
app.add_typer(inspection.release, name="release")
app.add_typer(enrolment.enrol, name="enrol")
app.add_typer(federation.federation, name="federation")
app.add_typer(operations.audit, name="audit")
app.add_typer(daemons.agent, name="agent")
app.add_typer(daemons.authenticator, name="authenticator")
app.add_typer(daemons.coordinator, name="coordinator")
app.add_typer(daemons.broker, name="broker")


def main() -> None:
    start_logging("bare")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the terminal's charset.
        sys.stdout.reconfigure(errors="backslashreplace")
    stop_as_on_ctrl_c()
    try:
        app(prog_name="fededauth")
    except (FedEDAuthError, OSError, sqlite3.DatabaseError) as error:
        logging.getLogger(__name__).error("Error: %s", explain(error))
        sys.exit(error.exit_code if isinstance(error, FedEDAuthError) else 1)
