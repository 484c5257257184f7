"""FedAvg as a plain PyTorch loop."""

import random

import torch
import workload

random.seed(workload.SEED)
torch.manual_seed(workload.SEED)
model, accuracies = workload.Mlp(), []
for _ in range(workload.ROUNDS):
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    sums, samples = {name: torch.zeros_like(tensor) for name, tensor in start.items()}, 0
    for client in random.sample(range(workload.CLIENTS), workload.PER_ROUND):
        inputs, labels = workload.shard(client)
        model.load_state_dict(start)
        workload.train(model, inputs, labels)
        samples += len(labels)
        for name, tensor in model.state_dict().items():
            sums[name].add_(tensor, alpha=len(labels))
    model.load_state_dict({name: total / samples for name, total in sums.items()})
    accuracies.append(workload.accuracy(model))
workload.report(accuracies)
