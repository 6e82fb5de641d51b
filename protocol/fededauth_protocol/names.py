"""The identifiers that go into topics, file names and signatures."""

import hashlib
import re
import time
from typing import Annotated

from msgspec import Meta

from fededauth_protocol.errors import InputError

OPERATOR = "operator"
AUTHENTICATOR = "authenticator"
COORDINATOR = "coordinator"
BROKER = "broker"
AGENT = "agent"
MAX_AUTHENTICATORS = 128
AUTHENTICATORS = (
    AUTHENTICATOR,
    *(f"{AUTHENTICATOR}-{n + 1}" for n in range(1, MAX_AUTHENTICATORS)),
)
"""A federation has the first so many."""
ROLES = (OPERATOR, COORDINATOR, *AUTHENTICATORS)
RESERVED = (*ROLES, BROKER)
"""Any other name is a site's."""

MAX_LINE = 2000

# Anything richer could act as a topic separator or wildcard, or as a path.
_NAME = r"\A[a-z0-9][a-z0-9-]{0,62}\Z"

Name = Annotated[str, Meta(pattern=_NAME)]
Digest = Annotated[str, Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]


def check_name(name: str) -> str:
    if not re.match(_NAME, name):
        raise InputError(
            f"{name!r} is not a usable name: give 1 to 63 lower-case letters, digits and hyphens, "
            "starting with a letter or digit."
        )
    return name


def role_of(name: str) -> str:
    return AUTHENTICATOR if name in AUTHENTICATORS else name if name in RESERVED else AGENT


def check_line(text: str, what: str) -> str:
    """Someone's words, which go on a record and are printed from it."""
    if not (0 < len(text.strip()) <= MAX_LINE and text.isprintable()):
        raise InputError(f"Give the {what} as one line of 1 to {MAX_LINE} characters.")
    return text.strip()


def date_of(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(max(moment, 0), 2**33)))


def digest_of(data: bytes | memoryview) -> Digest:
    return "sha256:" + hashlib.sha256(data).hexdigest()
