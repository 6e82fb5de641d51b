"""Plain training of ResNet-18, as the baselines do it. It imports nothing of ours."""

import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

MODEL = "resnet18.tv_in1k"
GOAL, RATIO = 0.9, 10
"""A baseline stops at this accuracy, or once it has taken this many times as long as we did."""
BATCH, RATE, MOMENTUM = 32, 0.01, 0.9


def normalised(pixels: np.ndarray) -> Tensor:
    mean, std = torch.tensor(IMAGENET_DEFAULT_MEAN), torch.tensor(IMAGENET_DEFAULT_STD)
    return ((torch.tensor(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)


def train(network: nn.Module, pixels: np.ndarray, labels: np.ndarray, epochs: int) -> None:
    optimiser = torch.optim.SGD(network.train().parameters(), RATE, MOMENTUM)
    images, targets = normalised(pixels), torch.tensor(labels).long()
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).tensor_split(-(-len(labels) // BATCH)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(images[rows]), targets[rows]).backward()
            optimiser.step()


@torch.no_grad()
def accuracy(network: nn.Module, pixels: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean(network.eval()(normalised(pixels)).argmax(1).numpy() == labels))
