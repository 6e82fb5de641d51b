"""CPU time to 90% test accuracy: a whole `simulate`, beside plain FedAvg with no network at all.

The baseline has all 50 sites, float32 SGD and 5 local epochs. It stops at 90%, or once it has used
ten times our CPU time. It resumes from its last round.
"""

import time

import msgspec
import numpy as np
import safetensors.torch
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from cells import BARE, Cells, table
from fededauth_models.images import Pixels
from fededauth_models.pretrained import load_pretrained
from fededauth_simulation.scenario import Scenario
from fededauth_simulation.sites import Site, make_sites

GOAL, RATIO = 0.9, 10
ROUNDS = (8, 12, 17, 24)
EPOCHS, BATCH, RATE, MOMENTUM = 5, 32, 0.01, 0.9


def normalised(pixels: Pixels) -> Tensor:
    mean, std = torch.tensor(IMAGENET_DEFAULT_MEAN), torch.tensor(IMAGENET_DEFAULT_STD)
    return ((torch.tensor(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)


def plain_round(network: nn.Module, sites: list[Site]) -> None:
    start = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    total = sum(len(site.images) for site in sites)
    mean = {name: torch.zeros(tensor.shape) for name, tensor in start.items()}
    network.train()
    for site in sites:
        network.load_state_dict(start)
        optimiser = torch.optim.SGD(network.parameters(), RATE, MOMENTUM)
        images, labels = normalised(site.images.pixels), torch.tensor(site.images.labels).long()
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(labels)).tensor_split(-(-len(labels) // BATCH)):
                optimiser.zero_grad()
                nn.functional.cross_entropy(network(images[rows]), labels[rows]).backward()
                optimiser.step()
        for name, tensor in network.state_dict().items():
            mean[name] += tensor * len(labels) / total
    network.load_state_dict(mean)


def plain_fedavg(cells: Cells, budget: float) -> list[tuple[float, float]]:
    """CPU seconds so far and accuracy, after each round. Its evaluation is not charged."""
    torch.set_num_threads(1)
    network = load_pretrained("resnet18.tv_in1k", None, num_classes=2)
    network.to(memory_format=torch.channels_last)
    sites, file = make_sites(Scenario(data=cells.corpus)), cells.work / "plain.safetensors"
    curve: list[tuple[float, float]] = []
    if file.exists():
        network.load_state_dict(safetensors.torch.load_file(file))
        with safetensors.safe_open(file, "pt") as saved:
            curve = msgspec.json.decode(saved.metadata()["curve"])
    while not curve or (curve[-1][0] < budget and curve[-1][1] < GOAL):
        torch.manual_seed(len(curve))
        started = time.process_time() - (curve[-1][0] if curve else 0)
        plain_round(network, sites)
        seconds = time.process_time() - started
        with torch.no_grad():
            calls = network.eval()(normalised(cells.test.pixels)).argmax(1).numpy()
        curve.append((seconds, float(np.mean(calls == cells.test.labels))))
        weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
        safetensors.torch.save_file(weights, file, {"curve": msgspec.json.encode(curve).decode()})
    return curve


def main() -> None:
    cells, rows = Cells("baseline", __doc__), []
    for rounds in ROUNDS:
        options = [*BARE, "--no-defences", "--rounds", str(rounds)]
        (run,) = cells.run({f"ours-{rounds}": options}, timed=False).values()
        accuracy = run.test.accuracy if run.test else 0
        rows.append([f"Ours, {rounds} rounds", f"{run.cost.cpu_s:.0f}", f"{accuracy:.1%}"])
        if accuracy >= GOAL:
            break
    for number, (seconds, accuracy) in enumerate(plain_fedavg(cells, RATIO * run.cost.cpu_s), 1):
        rows.append([f"Plain FedAvg, round {number}", f"{seconds:.0f}", f"{accuracy:.1%}"])
    table(["Run", "CPU seconds", "Accuracy"], rows)


if __name__ == "__main__":
    main()
