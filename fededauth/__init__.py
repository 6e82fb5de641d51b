"""FedEDAuth: one counterfeit-IC detector, trained by labs that share no photos."""

from fededauth.api import (
    inspect,
    make_ticket,
    screen,
    screen_embeddings,
    simulate,
    tag_gate,
)
from fededauth_protocol.errors import FedEDAuthError, InputError, PeerError, SetupError

__all__ = [
    "FedEDAuthError",
    "InputError",
    "PeerError",
    "SetupError",
    "inspect",
    "make_ticket",
    "screen",
    "screen_embeddings",
    "simulate",
    "tag_gate",
]
