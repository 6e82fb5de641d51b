"""Logging for a process that FedEDAuth itself starts."""

import logging
import sys


class _StandardError(logging.Handler):
    """Looks the stream up each time, because a progress bar swaps it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def start_logging(*, timestamps: bool) -> None:
    """Our own news, and only the errors of libraries."""
    handler = _StandardError()
    handler.addFilter(
        lambda record: record.name.startswith("fededauth") or record.levelno >= logging.ERROR
    )
    layout = "%(asctime)s %(levelname)s %(message)s" if timestamps else "%(message)s"
    logging.basicConfig(format=layout, level=logging.INFO, handlers=[handler], force=True)
