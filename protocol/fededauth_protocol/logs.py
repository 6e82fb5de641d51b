"""Logging for a process that FedEDAuth itself starts."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Literal


class _StandardError(logging.Handler):
    """Looks the stream up each time, because a progress bar swaps it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "event": str(record.msg),
            "message": super().format(record),
        }
        fields |= {key: getattr(record, key) for key in ("site", "round") if hasattr(record, key)}
        return json.dumps(fields, default=datetime.isoformat)


def start_logging(style: Literal["bare", "text", "json"]) -> None:
    """Our own news, and only the errors of libraries."""
    handler = _StandardError()
    handler.addFilter(
        lambda record: record.name.startswith("fededauth") or record.levelno >= logging.ERROR
    )
    layout = "%(asctime)s %(levelname)s %(message)s" if style == "text" else "%(message)s"
    handler.setFormatter(_JsonLines() if style == "json" else logging.Formatter(layout))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
