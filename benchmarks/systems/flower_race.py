"""Flower's simulation with stock FedAvg: `python flower_race.py FOLDER`, until it is stopped.

All sites train for one epoch a round, on a core each. Each round's test accuracy goes to a file.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

import plain

client, server = ClientApp(), ServerApp()


def network_of(arrays: ArrayRecord) -> torch.nn.Module:
    with torch.device("meta"):  # Spares it drawing weights that would be thrown away.
        network = timm.create_model(plain.MODEL, num_classes=2)
    network.load_state_dict(arrays.to_torch_state_dict(), assign=True)
    return network.to(memory_format=torch.channels_last)


@client.train()
def train(request: Message, context: Context) -> Message:
    folder, network = (
        Path(request.content["config"]["folder"]),
        network_of(request.content["arrays"]),
    )
    images = np.load(folder / f"site-{context.node_config['partition-id']}.npz")
    plain.train(network, images["pixels"], images["labels"], epochs=1)
    metrics = MetricRecord({"num-examples": len(images["labels"])})
    records = {"arrays": ArrayRecord(network.state_dict()), "metrics": metrics}
    return Message(RecordDict(records), reply_to=request)


@server.main()
def serve(grid: Grid, _: Context) -> None:
    folder = Path(sys.argv[1])

    def score(number: int, arrays: ArrayRecord) -> None:
        if number:
            accuracy = plain.accuracy(network_of(arrays), **np.load(folder / "test.npz"))
            with (folder / "accuracies").open("a") as file:
                print(accuracy, file=file)

    start = timm.create_model(plain.MODEL, pretrained=True, num_classes=2).state_dict()
    strategy = FedAvg(fraction_evaluate=0, min_available_nodes=sites())
    config = ConfigRecord({"folder": str(folder)})
    strategy.start(grid, ArrayRecord(start), 1000, train_config=config, evaluate_fn=score)


def sites() -> int:
    return len([*Path(sys.argv[1]).glob("site-*.npz")])


if __name__ == "__main__":
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"_node_ip_address": "127.0.0.1"},
    }
    run_simulation(server, client, sites(), backend_config=backend)
