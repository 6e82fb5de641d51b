"""CPU time to 90% test accuracy: a whole `simulate`, beside plain FedAvg with no network at all.

The baseline has all 50 sites, float32 SGD and 5 local epochs. It stops at 90%, or once it has used
ten times our CPU time. It resumes from its last round.
"""

import time

import msgspec
import safetensors.torch
import torch
from torch import nn

import plain
from cells import Cells, table
from fededauth_models.pretrained import load_pretrained
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.sites import Site, make_sites

EPOCHS = 5


def plain_round(network: nn.Module, sites: list[Site]) -> None:
    start = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    total = sum(len(site.images) for site in sites)
    mean = {name: torch.zeros(tensor.shape) for name, tensor in start.items()}
    for site in sites:
        network.load_state_dict(start)
        plain.train(network, site.images.pixels, site.images.labels, EPOCHS)
        for name, tensor in network.state_dict().items():
            mean[name] += tensor * len(site.images) / total
    network.load_state_dict(mean)


def plain_fedavg(cells: Cells, budget: float) -> list[tuple[float, float]]:
    """CPU seconds so far and accuracy, after each round. Its evaluation is not charged."""
    torch.set_num_threads(1)
    network = load_pretrained(plain.MODEL, None, num_classes=2)
    network.to(memory_format=torch.channels_last)
    sites, file = make_sites(Scenario(data=cells.corpus)), cells.work / "plain.safetensors"
    curve: list[tuple[float, float]] = []
    if file.exists():
        network.load_state_dict(safetensors.torch.load_file(file))
        with safetensors.safe_open(file, "pt") as saved:
            curve = msgspec.json.decode(saved.metadata()["curve"])
    while not curve or (curve[-1][0] < budget and curve[-1][1] < plain.GOAL):
        torch.manual_seed(len(curve))
        started = time.process_time() - (curve[-1][0] if curve else 0)
        plain_round(network, sites)
        seconds = time.process_time() - started
        curve.append((seconds, plain.accuracy(network, cells.test.pixels, cells.test.labels)))
        weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
        safetensors.torch.save_file(weights, file, {"curve": msgspec.json.encode(curve).decode()})
    return curve


def main() -> None:
    cells = Cells("baseline", __doc__)
    run = cells.shortest_to(plain.GOAL, timed=False)
    assert run.test
    rows = [[f"Ours, {run.rounds} rounds", f"{run.cost.cpu_s:.0f}", f"{run.test.accuracy:.1%}"]]
    for number, (seconds, accuracy) in enumerate(
        plain_fedavg(cells, plain.RATIO * run.cost.cpu_s), 1
    ):
        rows.append([f"Plain FedAvg, round {number}", f"{seconds:.0f}", f"{accuracy:.1%}"])
    table(["Run", "CPU seconds", "Accuracy"], rows)


if __name__ == "__main__":
    main()
