"""The coordinator's check on tags, for rounds that another framework runs. No torch."""

import time
from pathlib import Path

import msgspec

from fededauth_coordinator.membership import Membership
from fededauth_protocol.errors import InputError, PeerError
from fededauth_protocol.files import read_json
from fededauth_protocol.lists import Roster, TagList, file_of, kind_of, read_list, trust_after
from fededauth_protocol.names import date_of, digest_of
from fededauth_protocol.tags import Ticket, VerifiedTag, Voucher
from fededauth_protocol.trust import TRUST_FILE, Trust

MAX_TICKET_BYTES = 16 << 10


class TagGate:
    """Admits one update from each tagged site. Make one for each round.

    `folder` holds `trust.json`, `roster.json` and each authenticator's tag list, as the
    coordinator's state folder does. `context` names the round, and must never be used again.
    """

    def __init__(self, folder: Path, context: str) -> None:
        trust, now = read_json(folder / TRUST_FILE, Trust), time.time()
        for signer in trust.list_signers:  # Keys may have changed since trust.json was copied.
            trust = trust_after(folder, trust, signer)
        roster, revoked_tags = read_list(folder, trust, Roster), dict[str, int]()
        for signer in trust.list_signers:
            held = read_list(folder, trust, kind_of(signer), signer)
            if not now < held.expires:
                raise InputError(
                    f"{folder / file_of(signer)} went stale on {date_of(held.expires)}, so a "
                    "revocation could go unseen. Get a new one."
                )
            revoked_tags |= held.revoked if isinstance(held, TagList) else {}
        self._context, self._sites = context, roster.sites
        self._admitted: set[str] = set()
        self._membership = Membership(trust, {})
        self._membership.follow(trust, self._sites, roster.revoked, revoked_tags, now)

    def admit(self, ticket: bytes, payload: bytes) -> VerifiedTag:
        """The site's tag, if `ticket` is its word for this very `payload`. Else `PeerError`."""
        if not isinstance(ticket, bytes) or not 0 < len(ticket) <= MAX_TICKET_BYTES:
            raise PeerError("no ticket")
        try:
            shown = msgspec.json.decode(ticket, type=Ticket)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise PeerError(f"not a ticket: {error}") from None
        if shown.site not in self._sites:
            raise PeerError("the site is not on the roster")
        voucher = shown.voucher.verify(self._sites[shown.site], Voucher)
        tag = self._membership.verify(shown.site, voucher.tag, time.time())
        if (voucher.context, voucher.payload) != (self._context, digest_of(payload)):
            raise PeerError("the ticket is for another round or update")
        if tag.site in self._admitted:
            raise PeerError("replayed: the site has already answered in this round")
        self._admitted.add(tag.site)
        return tag
