"""Sites that a test steers by hand, for a real coordinator."""

import asyncio
from contextlib import closing

import numpy as np

from fededauth_coordinator.ledger import Ledger
from fededauth_models.deltas import encode
from fededauth_protocol.messages import Done, Join, Train, Update, Welcome
from fededauth_protocol.party import Party
from fededauth_protocol.tensors import pack, unpack


class ScriptedSite:
    def __init__(self, federation, name, broker, weights):
        self.name, self.weights, self.tag = name, weights, federation.tag(name)
        self.orders = asyncio.Queue()
        self.endpoint = federation.endpoint(name, broker, self._answer)
        self.run = self.endpoint.run

    async def _answer(self, _, request):
        if isinstance(request, Train):
            self.orders.put_nowait(request)
        return Done()

    async def join(self):
        return await self.endpoint.ask("coordinator", Join(self.tag), Welcome)

    def delta(self, bias):
        """It changes only the head's bias, so the model shows whose updates went in."""
        delta = {name: np.zeros_like(tensor) for name, tensor in self.weights.items()}
        return encode(delta | {"fc.bias": np.float32([bias, 0])})

    async def send(self, order, data, **changes):
        with self.endpoint.blobs.offer(data) as offer:
            fields = {"round": order.round, "base_model": order.model.digest, "tag": self.tag}
            update = Update(**fields | changes, delta=offer.to("coordinator"))
            await self.endpoint.ask("coordinator", update, Done)

    async def take_turn(self, bias, earliest=0):
        while (order := await self.orders.get()).round < earliest:
            pass  # An order is repeated while its round is open.
        await self.send(order, pack(self.delta(bias)))
        return order.round


def final_weights(folder):
    with closing(Ledger(Party(folder), owner=False)) as ledger:
        tensors = unpack(ledger.blobs.get(ledger.position().checkpoint))
    return {name: tensor for name, tensor in tensors.items() if "/" not in name}
