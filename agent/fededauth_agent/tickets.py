"""Show the site's tag to a server that does not speak our protocol."""

from pathlib import Path

import msgspec

from fededauth_agent.ledger import latest_tag
from fededauth_protocol.errors import InputError
from fededauth_protocol.names import AGENT, digest_of
from fededauth_protocol.party import Party
from fededauth_protocol.signed import sign
from fededauth_protocol.tags import Ticket, Voucher


def make_ticket(state: Path, context: str, payload: bytes) -> bytes:
    """A tag alone could be copied, so the site signs it together with the round and the update."""
    party = Party(state, AGENT)
    if (tag := latest_tag(state)) is None:
        raise InputError(f"{party.name} has no tag. Get one: fededauth agent run --until verdict")
    voucher = Voucher(tag=tag, context=context, payload=digest_of(payload))
    return msgspec.json.encode(Ticket(party.name, sign(party.keys, voucher)))
