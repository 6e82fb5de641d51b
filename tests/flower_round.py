"""Runs the example's strategy for two rounds in Flower's own loop, and prints the model.

The first node has a tag, and adds 1. The others add 1,000: one without a ticket, one with the
first node's ticket, and one with a ticket of its own making.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from flower_gate import TaggedFedAvg, with_ticket
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity

folder, requests = Path(sys.argv[1]), []
TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1


def train(request, step):
    (weights,) = request.content["arrays"].to_numpy_ndarrays()
    records = {
        "arrays": ArrayRecord([weights + step]),
        "metrics": MetricRecord({"num-examples": 0}),
    }
    return Message(RecordDict(records), reply_to=request)


def push_messages(messages):
    requests[:] = messages
    for number, request in enumerate(requests):
        request.metadata._message_id = str(number)
    return [request.metadata.message_id for request in requests]


def pull_messages(_):
    honest = with_ticket(train(requests[0], 1), requests[0], folder / "lab-a")
    bare, thief, forger = (train(request, 1000) for request in requests[1:])
    thief.content["fededauth"] = honest.content["fededauth"]
    forger.content["fededauth"] = ConfigRecord({"ticket": "let me in"})
    return [bare, thief, forger, honest]


grid = SimpleNamespace(
    get_node_ids=lambda: [2, 3, 4, 5], push_messages=push_messages, pull_messages=pull_messages
)
strategy = TaggedFedAvg(folder / "authenticator", fraction_evaluate=0)
result = strategy.start(grid, ArrayRecord([np.zeros(2)]), num_rounds=2)
print(json.dumps(result.arrays.to_numpy_ndarrays()[0].tolist()))
