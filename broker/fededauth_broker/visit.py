"""A command's short stay on the broker, to ask the roles something."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from fededauth_broker import tasks
from fededauth_broker.address import BrokerAddress
from fededauth_broker.endpoint import Endpoint
from fededauth_protocol.errors import PeerError
from fededauth_protocol.messages import Content
from fededauth_protocol.party import Party

CONNECT_SECONDS = 15.0
REPLY_SECONDS = 15.0


def ask_each[T](
    party: Party,
    address: BrokerAddress,
    peers: Sequence[str],
    ask: Callable[[Endpoint, str], Awaitable[T]],
    seconds: float = REPLY_SECONDS,
) -> dict[str, T | PeerError]:
    """Each peer's answer, or why there is none."""

    async def refuse(*_: object) -> Content:
        raise PeerError(f"{party.name} is not running")

    async def one(endpoint: Endpoint, peer: str) -> T | PeerError:
        if not await endpoint.link.comes_up(CONNECT_SECONDS):
            return PeerError(f"no connection to the broker at {address}: {endpoint.link.problem}")
        try:
            async with asyncio.timeout(seconds):
                return await ask(endpoint, peer)
        except TimeoutError:
            return PeerError("no reply in time")
        except PeerError as error:
            return error

    async def each(endpoint: Endpoint) -> dict[str, T | PeerError]:
        answers = await asyncio.gather(*(one(endpoint, peer) for peer in peers))
        return dict(zip(peers, answers, strict=True))

    with tempfile.TemporaryDirectory() as spool:
        endpoint = Endpoint(party, address, Path(spool), refuse)
        endpoint.link.quiet = True
        return tasks.run(tasks.race(each(endpoint), endpoint.run()))
