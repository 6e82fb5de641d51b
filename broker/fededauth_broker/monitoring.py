"""How a daemon shows itself: `status.json`, warnings ahead of expiry, and Prometheus metrics."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Literal, NoReturn

from msgspec import Meta
from msgspec.structs import replace

from fededauth_protocol.certificates import TLS_FILE, read_certificate
from fededauth_protocol.errors import InputError
from fededauth_protocol.files import Settings, read_json, write_json
from fededauth_protocol.lists import title_of
from fededauth_protocol.messages import STATUS_FILE, Status
from fededauth_protocol.names import OPERATOR, ROLES, date_of
from fededauth_protocol.party import Party

log = logging.getLogger(__name__)

CERTIFICATE_NOTICE = 30 * 86400
LIST_NOTICE = 0.25
"""The share of a list's life that is left when its end is announced."""
_REMINDER = 86400


class MonitoringSettings(Settings, frozen=True):
    log_format: Literal["text", "json"] = "text"
    metrics_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    metrics_host: str = "127.0.0.1"


def expiries(party: Party, now: float) -> Iterator[tuple[str, float, str | None]]:
    """What runs out: its name among the metrics, when, and a warning if that is near."""

    def warning(what: str, end: float, notice: float, remedy: str) -> str | None:
        verb = "expired" if end <= now else "expires"
        return f"The {what} {verb} on {date_of(end)}. {remedy}" if end - now < notice else None

    if (party.folder / TLS_FILE).exists():
        end = read_certificate(party.folder / TLS_FILE).not_valid_after_utc.timestamp()
        remedy = f"Renew it with: fededauth enrol request {party.name}"
        if party.name == OPERATOR:
            remedy = "Renew it with: fededauth federation rotate --authority"
        yield "certificate", end, warning("TLS certificate", end, CERTIFICATE_NOTICE, remedy)
    for signer, held in party.lists.items() if party.name in ROLES else ():
        title, notice = title_of(signer), LIST_NOTICE * (held.expires - held.issued)
        text = warning(title, held.expires, notice, held.REMEDY)
        yield title.replace(" ", "_").replace("-", "_"), held.expires, text


class Monitor:
    def __init__(
        self,
        party: Party,
        settings: MonitoringSettings,
        describe: Callable[[], Status],
        counters: Callable[[], dict[str, float]] = dict,
    ) -> None:
        self._party, self._settings = party, settings
        self._describe, self._counters = describe, counters
        self._written: Status | None = None
        self._warned: dict[str, float] = {}

    def status(self) -> Status:
        """It also logs what is about to expire, once a day."""
        now = time.time()
        own, ends = self._describe(), list(expiries(self._party, now))
        for name, _, text in ends:
            if text and now > self._warned.get(name, 0) + _REMINDER:
                self._warned[name] = now
                log.warning(text)
        return replace(
            own,
            warnings=(*own.warnings, *(text for _, _, text in ends if text)),
            figures=own.figures
            | {f"{name}_expiry_timestamp_seconds": end for name, end, _ in ends},
        )

    async def run(self, interval: float) -> NoReturn:
        port = self._settings.metrics_port
        with self._metrics(self._settings.metrics_host, port) if port else nullcontext():
            while True:
                if (status := self.status()) != self._written:
                    write_json(self._party.folder / STATUS_FILE, status, private=True)
                    self._written = status
                await asyncio.sleep(interval)

    @contextmanager
    def _metrics(self, host: str, port: int) -> Iterator[None]:
        from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

        def collect() -> Iterator[Metric]:
            status = self._written or Status("")
            counts = {"warnings": len(status.warnings), "sites_missing": len(status.missing)}
            for name, value in (status.figures | counts | self._counters()).items():
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                yield kind(f"fededauth_{name}", name.replace("_", " "), value)

        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(type("Figures", (), {"collect": staticmethod(collect)})())
        try:
            server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise InputError(f"Cannot serve metrics on {host}:{port}: {error}") from error
        try:
            yield
        finally:
            server.shutdown()
            server.server_close()


def read_status(folder: Path) -> Status:
    path = folder / STATUS_FILE
    return read_json(path, Status) if path.exists() else Status("Starting")
