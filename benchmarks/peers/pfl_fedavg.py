"""FedAvg in pfl. Under torchrun, its processes share each round's clients."""

import random

import numpy as np
import torch
import workload
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel


class Mlp(workload.Mlp):
    def loss(self, inputs, labels):
        return torch.nn.functional.cross_entropy(self(inputs), labels)

    @torch.no_grad()
    def metrics(self, inputs, labels):
        return {"accuracy": Weighted((self(inputs).argmax(1) == labels).sum().item(), len(labels))}


class Testing(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        accuracies.append(workload.accuracy(model.pytorch_model))
        return False, Metrics()


def cohorts():
    """No client twice in a round, as in the others. pfl's own `random` sampler draws with replacement."""
    rng = random.Random(workload.SEED)
    while True:
        yield from rng.sample(range(workload.CLIENTS), workload.PER_ROUND)


def dataset(client):
    inputs, labels = workload.shard(client)
    order = torch.randperm(len(labels))  # a Dataset does not shuffle
    return Dataset((inputs[order], labels[order]), user_id=str(client))


np.random.seed(workload.SEED)
torch.manual_seed(workload.SEED)
network, accuracies = Mlp(), []
model = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1.0))
FederatedAveraging().run(
    # Evaluation here means on each client's own data, which the others do not do.
    NNAlgorithmParams(workload.ROUNDS, workload.ROUNDS + 1, train_cohort_size=workload.PER_ROUND, val_cohort_size=None),
    SimulatedBackend(FederatedDataset(dataset, cohorts().__next__), None, [WeightByDatapoints()]),
    model,
    NNTrainHyperParams(workload.BATCH, workload.EPOCHS, workload.LEARNING_RATE),
    NNEvalHyperParams(None),
    callbacks=[Testing()],
    send_metrics_to_platform=False,
)
if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
    workload.report(accuracies)
