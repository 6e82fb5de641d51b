"""A Flower app that does all but train. Its clients never import torch."""

import time
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


@client.train()
def train(request: Message, context: Context) -> Message:
    step = np.float32(1e-12 * (1 + context.node_id % 1_000_000))  # Equal objects are sent once.
    arrays = {name: Array(one.numpy() + step) for name, one in request.content["arrays"].items()}
    records = {"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(records), reply_to=request)


@server.main()
def main(grid: Grid, context: Context) -> None:
    """After the measured rounds comes one more, in which it also tries the model, as ours does."""
    work, sites, rounds = (context.run_config[key] for key in ("work", "sites", "rounds"))

    def note(number: int, arrays: ArrayRecord) -> None:
        (Path(work) / f"round-{number}").touch()
        if number == rounds:
            time.sleep(1)  # For the readings to be taken.
            try_model(arrays)

    with np.load(Path(work) / "model.npz") as model:
        start = ArrayRecord({name: Array(model[name]) for name in model})
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=sites, min_available_nodes=sites)
    strategy.start(grid, start, rounds + 1, evaluate_fn=note)


def try_model(arrays: ArrayRecord) -> None:
    import timm
    import torch

    network = timm.create_model("resnet18", num_classes=2).eval()
    network.load_state_dict(arrays.to_torch_state_dict(), strict=False)
    with torch.no_grad():
        network(torch.zeros(1, 3, 128, 128))
