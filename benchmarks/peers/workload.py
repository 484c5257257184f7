"""What the peers share: the data that benchmarks/emulator.py wrote, ECA-FL's MLP, and a client's local training."""

import json
import os
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import nn

CLIENTS, PER_ROUND, EPOCHS, BATCH, LEARNING_RATE = 100, 20, 5, 32, 0.01
WIDTHS = (20, 64, 64, 5)
ROUNDS, SEED = int(os.environ["PEER_ROUNDS"]), int(os.environ["PEER_SEED"])


@cache
def _arrays() -> dict[str, torch.Tensor]:
    with np.load(os.environ["PEER_DATA"]) as file:
        return {name: torch.from_numpy(file[name]) for name in file}


@cache
def shard(client: int) -> tuple[torch.Tensor, torch.Tensor]:
    rows = _arrays()["owners"] == client
    return _arrays()["inputs"][rows], _arrays()["labels"][rows]


def test_data() -> tuple[torch.Tensor, torch.Tensor]:
    return _arrays()["test_inputs"], _arrays()["test_labels"]


class Mlp(nn.Sequential):
    def __init__(self) -> None:
        linears = [nn.Linear(*pair) for pair in pairwise(WIDTHS)]
        for linear in linears:
            nn.init.kaiming_normal_(linear.weight)
            nn.init.zeros_(linear.bias)
        super().__init__(*[layer for linear in linears for layer in (linear, nn.ReLU())][:-1])


def train(model: Mlp, inputs: torch.Tensor, labels: torch.Tensor) -> None:
    """Slices of tensors, since a DataLoader would take longer than the steps."""
    optimiser = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    for _ in range(EPOCHS):
        order = torch.randperm(len(labels))
        for batch, targets in zip(inputs[order].split(BATCH), labels[order].split(BATCH), strict=True):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(batch), targets).backward()
            optimiser.step()


@torch.no_grad()
def accuracy(model: Mlp) -> float:
    inputs, labels = test_data()
    return (model(inputs).argmax(1) == labels).float().mean().item()


def report(accuracies: list[float]) -> None:
    with open(os.environ["PEER_RESULT"], "w") as file:  # noqa: PTH123
        json.dump(accuracies, file)
