"""The roles pass signed lists to each other."""

import asyncio
import logging
from typing import NoReturn

import msgspec

from fededauth_broker.endpoint import MAX_REPEAT, Endpoint
from fededauth_broker.tasks import race
from fededauth_protocol.errors import PeerError
from fededauth_protocol.lists import Bulletin
from fededauth_protocol.messages import Done, Publish
from fededauth_protocol.names import AUTHENTICATORS, COORDINATOR, OPERATOR
from fededauth_protocol.party import Party

log = logging.getLogger(__name__)

_RESEND_SECONDS = 60


class Delivery:
    """Keeps one peer up with one signer's list.

    It sends each new one at once, and the same one now and then: the peer may have been away when
    the operator sent the roster, or restored from a backup.
    """

    def __init__(self, party: Party, endpoint: Endpoint, signer: str, peer: str) -> None:
        self._party, self._endpoint, self._signer, self._peer = party, endpoint, signer, peer
        self._list, self._is_new = party.lists.get(signer), asyncio.Event()
        self._confirmed = False

    def refresh(self) -> None:
        if (held := self._party.lists.get(self._signer)) != self._list:
            self._list, self._confirmed = held, False
            self._is_new.set()

    def warnings(self) -> list[str]:
        """Only the signer need worry: others may hold an older list than the peer."""
        if (held := self._list) and self._signer == self._party.name and not self._confirmed:
            return [f"The {self._peer} has not yet confirmed {held.TITLE} {held.serial}"]
        return []

    async def run(self) -> NoReturn:
        while True:
            self._is_new.clear()
            await race(self._send(), self._is_new.wait())

    async def _send(self) -> None:
        try:
            if (held := self._list) and self._signer in self._party.lists:
                await publish(self._endpoint, self._peer, self._party.bulletin(self._signer))
                self._confirmed = held is self._list
        except PeerError as error:
            level = logging.WARNING if self._signer == self._party.name else logging.DEBUG
            log.log(level, "The %s did not take the list: %s", self._peer, error)
            await asyncio.sleep(MAX_REPEAT)
        else:
            await asyncio.sleep(_RESEND_SECONDS)


def deliveries(party: Party, endpoint: Endpoint) -> list[Delivery]:
    """The roster goes both ways between the coordinator and each authenticator. Tag lists go to
    the coordinator.
    """
    if party.name == COORDINATOR:
        return [Delivery(party, endpoint, OPERATOR, one.name) for one in party.trust.authenticators]
    signers = (OPERATOR, party.name) if party.name in AUTHENTICATORS else ()
    return [Delivery(party, endpoint, signer, COORDINATOR) for signer in signers]


async def publish(endpoint: Endpoint, peer: str, bulletin: Bulletin) -> None:
    """Returns once the peer has stored the list."""
    with endpoint.blobs.offer(msgspec.json.encode(bulletin)) as offer:
        await endpoint.ask(peer, Publish(offer.to(peer)), Done)
