"""Let only tagged sites into a Flower strategy. Both ends need only the base install and `flwr`.

In the ServerApp, use `TaggedFedAvg(folder)` in place of `FedAvg()`. In the ClientApp, return
`with_ticket(reply, request, state)` from training. Each site keeps its tag fresh with
`fededauth agent run --until verdict`, and the server needs fresh lists in its folder.

A tag says only that a site showed clean data. None of our checks on updates run here.
"""

import logging
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

import fededauth

log = logging.getLogger(__name__)

MOST_IMAGES = 256
"""A site's weight comes from its tag, up to this, and never from its own word."""


def payload_of(message: Message) -> bytes:
    records = message.content.array_records
    return msgspec.msgpack.encode(
        {key: {name: array.data for name, array in one.items()} for key, one in records.items()},
        order="sorted",
    )


def with_ticket(reply: Message, request: Message, state: Path) -> Message:
    ticket = fededauth.make_ticket(state, request.content["config"]["context"], payload_of(reply))
    reply.content["fededauth"] = ConfigRecord({"ticket": ticket})
    return reply


class TaggedFedAvg(FedAvg):
    def __init__(self, folder: Path, **options: Any) -> None:
        super().__init__(**options)
        self._folder, self._context = folder, ""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config["context"] = self._context = secrets.token_hex(16)
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        gate, admitted = fededauth.tag_gate(self._folder, self._context), []
        for reply in (reply for reply in replies if reply.has_content()):
            ticket = reply.content.config_records.get("fededauth", {}).get("ticket", b"")
            try:
                tag = gate.admit(ticket, payload_of(reply))
            except fededauth.PeerError as error:
                log.warning("Refused node %d: %s", reply.metadata.src_node_id, error)
                continue
            for metrics in reply.content.metric_records.values():
                metrics[self.weighted_by_key] = min(sum(tag.class_counts), MOST_IMAGES)
            admitted.append(reply)
        return super().aggregate_train(server_round, admitted)
