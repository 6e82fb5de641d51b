"""Where a broker is, and how to get in."""

import ipaddress
import ssl
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from fededauth_protocol.errors import InputError
from fededauth_protocol.files import Settings

_PORTS = {"mqtt": 1883, "mqtts": 8883}


class BrokerAddress(Settings, frozen=True):
    """The `[broker]` table of a role's config."""

    url: str
    ca_file: Path | None = None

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

    @property
    def parts(self) -> SplitResult:
        return urlsplit(self.url.strip())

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
            return ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise InputError(f"Cannot use {self.ca_file} as a CA file: {error}") from error

    def __str__(self) -> str:
        """Without the password, for logs."""
        return f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
