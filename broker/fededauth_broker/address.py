"""Where a broker is, and how to get in."""

import ipaddress
import socket
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import socks

from fededauth_protocol.errors import InputError
from fededauth_protocol.files import Settings

_PORTS = {"mqtt": 1883, "mqtts": 8883}


class BrokerAddress(Settings, frozen=True):
    """The `[broker]` table of a role's config."""

    url: str
    ca_file: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    """If it is not in the certificate's file."""
    proxy: str | None = None
    alpn: str | None = None

    def __post_init__(self) -> None:
        form = "Write it as mqtts://[user:password@]host[:port], or mqtt://127.0.0.1:port."
        try:
            usable = self.parts.scheme in _PORTS and self.host.encode("idna") and self.port
        except ValueError:
            usable = False
        if not usable:
            raise InputError(f"The broker's URL is not usable. {form}")
        if self.parts.scheme == "mqtt" and not is_loopback(self.host):
            raise InputError(f"The broker {self.host} is not on this machine, so needs TLS. {form}")
        try:
            proxy = self.proxy_parts
            named = proxy.scheme == "http" and (proxy.hostname or "").encode("idna") and proxy.port
        except ValueError:
            named = False
        if self.proxy is not None and not named:
            raise InputError("Write the proxy as http://[user:password@]host:port.")
        if self.proxy and self.parts.scheme == "mqtt":
            raise InputError(f"A connection through a proxy needs TLS. {form}")

    @property
    def parts(self) -> SplitResult:
        return urlsplit(self.url.strip())

    @property
    def proxy_parts(self) -> SplitResult:
        return urlsplit((self.proxy or "").strip())

    @property
    def proxy_options(self) -> dict[str, Any]:
        """As PySocks takes them. The proxy looks the broker's name up."""
        proxy = self.proxy_parts
        return {
            "proxy_type": socks.HTTP,
            "proxy_addr": proxy.hostname,
            "proxy_port": proxy.port,
            "proxy_rdns": True,
            "proxy_username": unquote(proxy.username or ""),
            "proxy_password": unquote(proxy.password or ""),
        }

    def connect(self, seconds: float) -> socket.socket:
        if self.proxy:
            target: Any = (self.host, self.port)
            return socks.create_connection(target, int(seconds), **self.proxy_options)
        return socket.create_connection((self.host, self.port), seconds)

    @property
    def host(self) -> str:
        return self.parts.hostname or ""

    @property
    def port(self) -> int:
        return self.parts.port or _PORTS[self.parts.scheme]

    def tls(self) -> ssl.SSLContext | None:
        if self.parts.scheme == "mqtt":
            return None
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise InputError(f"Cannot use {self.ca_file} as a CA file: {error}") from error
        if self.certificate:
            try:
                context.load_cert_chain(self.certificate, self.key, password="")
            except OSError as error:
                raise InputError(f"Cannot use {self.certificate} for TLS: {error}") from error
        if self.alpn:
            context.set_alpn_protocols([self.alpn])
        return context

    def __str__(self) -> str:
        """Without the password, for logs."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
