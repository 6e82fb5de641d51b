"""What every role does on the broker besides its own work: follow keys and lists, and report."""

import asyncio
import logging
import time
from collections.abc import Callable
from itertools import islice
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from fededauth_broker.address import BrokerAddress
from fededauth_broker.delivery import deliveries
from fededauth_broker.endpoint import Endpoint, Handler
from fededauth_broker.monitoring import Monitor, MonitoringSettings
from fededauth_broker.tasks import race
from fededauth_protocol.errors import PeerError
from fededauth_protocol.lists import MAX_BULLETIN_BYTES, Bulletin
from fededauth_protocol.messages import Content, Done, Inquiry, Ping, Pong, Publish, Status
from fededauth_protocol.names import AUTHENTICATORS, OPERATOR, ROLES
from fededauth_protocol.party import Party

log = logging.getLogger(__name__)

_MAX_MISSING = 300
"""Sites named in a status that must fit one message."""


class Station:
    def __init__(
        self,
        party: Party,
        address: BrokerAddress,
        settings: MonitoringSettings,
        handler: Handler,
        describe: Callable[[], Status],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_change` is called once the party's keys, trust or lists have changed."""
        self._party, self._handler = party, handler
        self._describe, self._on_change, self._version = describe, on_change, party.version
        self.endpoint = Endpoint(party, address, party.folder / "spool", self._answer)
        self._monitor = Monitor(party, settings, self._status, self._counters)
        self._interval = 0.5 if party.name in ROLES else 3.0
        self._deliveries = deliveries(party, self.endpoint)

    async def run(self) -> NoReturn:
        monitoring = self._monitor.run(2 * self._interval)
        sending = (delivery.run() for delivery in self._deliveries)
        await race(self.endpoint.run(), self._follow(), monitoring, *sending)

    def refresh(self) -> None:
        self._party.refresh()
        if self._party.version != self._version:
            self._version = self._party.version
            for delivery in self._deliveries:
                delivery.refresh()
            self._on_change()

    async def _follow(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._interval)
            self.refresh()

    async def _answer(self, sender: str, request: Content) -> Content:
        match request:
            case Ping():
                return Pong(time.time())
            case Publish() if sender in ROLES and self._party.name in ROLES:
                data = await self.endpoint.blobs.fetch(sender, request.bulletin, MAX_BULLETIN_BYTES)
                self.refresh()  # A newer one may just have been installed as a file.
                try:
                    self._party.take(msgspec.json.decode(data, type=Bulletin))
                except (msgspec.DecodeError, PeerError) as error:
                    raise PeerError(f"the list is refused: {error}") from None
                self.refresh()
                return Done()
            case Inquiry(site=None) if sender == OPERATOR:
                status = self._monitor.status()
                # A lab's verdict is not the operator's to know.
                shown = 0 if self._party.name in AUTHENTICATORS else _MAX_MISSING
                missing = {site: why[:200] for site, why in islice(status.missing.items(), shown)}
                return replace(status, missing=missing, awaited=status.awaited[:shown])
        return await self._handler(sender, request)

    def _status(self) -> Status:
        status, link, warnings = self._describe(), self.endpoint.link, []
        if not link.connected.is_set():
            warnings.append(f"No connection to the broker at {link.address}: {link.problem}")
        if muted := sorted(self.endpoint.muted):
            warnings.append(f"Not listening to {', '.join(muted[:20])}, for sending too much")
        warnings += [line for delivery in self._deliveries for line in delivery.warnings()]
        figures = {"connected": link.connected.is_set(), "epoch": self._party.trust.epoch}
        return replace(
            status,
            warnings=(*warnings, *status.warnings),
            figures=status.figures | {name: float(value) for name, value in figures.items()},
        )

    def _counters(self) -> dict[str, float]:
        return {
            "sent_bytes_total": self.endpoint.link.bytes_sent,
            "received_bytes_total": self.endpoint.link.bytes_received,
            "dropped_messages_total": sum([*self.endpoint.dropped.values()]),
        }
