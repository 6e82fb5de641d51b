"""Serves the dashboard. It answers GET alone, and has no login."""

import ipaddress
import logging
import socket
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from fededauth_coordinator.config import CoordinatorConfig, DashboardSettings
from fededauth_coordinator.dashboard.board import PAGE, read_board, state_folder
from fededauth_protocol.errors import FedEDAuthError, InputError
from fededauth_protocol.pages import template

log = logging.getLogger(__name__)

_PACKAGE = "fededauth_coordinator"


class Dashboard(ThreadingHTTPServer):
    def __init__(self, folder: Path, settings: DashboardSettings) -> None:
        self._folder, self._host = state_folder(folder), settings.host
        self._template = template(_PACKAGE, "dashboard.html")
        self._reading = threading.Lock()
        self.address_family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        try:
            super().__init__((settings.host, settings.port), _Handler)
        except OSError as error:
            place = f"{settings.host}:{settings.port}"
            raise InputError(f"Cannot serve the dashboard on {place}: {error}") from error
        host = f"[{self._host}]" if ":" in self._host else self._host
        self.url = f"http://{host}:{self.server_port}/"

    def knows(self, host: str) -> bool:
        """Any other name may be a foreign page's own, which it has pointed at this address."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            own = ("localhost", self._host.lower(), socket.gethostname().lower())
            return name in own or bool(ipaddress.ip_address(name))
        return False

    def page(self, query: dict[str, str]) -> str:
        search, state, page = (query.get(key, "")[:64] for key in ("search", "state", "page"))
        with self._reading:  # Many viewers must not slow the coordinator down.
            board = read_board(self._folder, search, state)
            pages = max(1, -(-len(board.sites) // PAGE))
            number = min(max(int(page) if page.isdecimal() else 1, 1), pages)
            return self._template.render(
                board=board, search=search, state=state, page=number, pages=pages, rows=PAGE
            )


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard
    timeout = 10

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if not self.server.knows(self.headers.get("Host", "")):
            self.send_error(HTTPStatus.FORBIDDEN, "Use the dashboard's own address")
        elif path == "/dashboard.js":
            self._send(files(_PACKAGE).joinpath("templates", path[1:]).read_text(), "javascript")
        elif path != "/":
            self.send_error(HTTPStatus.NOT_FOUND)
        else:
            try:
                page = self.server.page(dict(parse_qsl(query)))
            except (FedEDAuthError, OSError, sqlite3.DatabaseError) as error:
                self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, explain=str(error))
            else:
                self._send(page, "html")

    def _send(self, text: str, kind: str) -> None:
        body = text.encode()
        with suppress(ConnectionError):
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", f"text/{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Frame-Options", "DENY")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        log.debug(format, *args)


@contextmanager
def serving(server: Dashboard) -> Iterator[str]:
    """On a thread of its own. Yields the URL."""
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield server.url
        finally:
            server.shutdown()


@contextmanager
def beside_the_coordinator(config: CoordinatorConfig) -> Iterator[None]:
    """A port that is taken is no reason to stop training."""
    with ExitStack() as stack:
        if config.dashboard.enabled:
            try:
                url = stack.enter_context(serving(Dashboard(config.state, config.dashboard)))
                log.info("The dashboard is at %s", url)
            except InputError as error:
                log.warning("Going on without the dashboard. %s", error)
        yield
