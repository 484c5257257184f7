"""One node's local training. Equations are those of the energy-adaptive control paper."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch.nn import functional
from torch.optim.sgd import sgd

from sunfed.errors import InputError
from sunfed.jobs import Train
from sunfed.learning.batches import Feed, batch_starts
from sunfed.learning.models import Network
from sunfed.methods import Recipe

Teacher = Callable[[torch.Tensor], torch.Tensor]


def distillation_loss(student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
    """Equation 5, KL(teacher || student), averaged over the batch. The paper has no factor of temperature squared."""
    log_student, log_teacher = (functional.log_softmax(logits / temperature, dim=1) for logits in (student, teacher))
    return functional.kl_div(log_student, log_teacher, reduction="batchmean", log_target=True)


def local_loss(
    logits: torch.Tensor, targets: torch.Tensor, taught: torch.Tensor | None, recipe: Recipe
) -> torch.Tensor:
    """Equation 6; without a teacher's logits, the task loss alone."""
    loss = functional.cross_entropy(logits, targets)
    if taught is None:
        return loss
    return loss + recipe.distill_weight * distillation_loss(logits, taught, recipe.temperature)


class Sgd:
    """torch's fused SGD without its Optimizer class, which imports the compiler and outweighs a tiny model's step."""

    def __init__(self, network: Network, recipe: Recipe) -> None:
        self.weights: list[torch.Tensor] = list(network.parameters())
        self.param_groups = [{"params": self.weights}]  # all that GradScaler asks of an optimiser, beside `step`
        self.velocities = [torch.zeros_like(weight) for weight in self.weights]
        self.recipe = recipe

    def step(self) -> None:
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self.weights]
        with torch.no_grad():
            sgd(
                self.weights,
                gradients,
                list(self.velocities) if self.recipe.momentum else [],
                fused=True,
                lr=self.recipe.learning_rate,
                momentum=self.recipe.momentum,
                weight_decay=0.0,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )

    def zero_grad(self) -> None:
        for weight in self.weights:
            weight.grad = None


def fit(
    job: Train,
    student: Network,
    teacher: Teacher | None,
    feed: Feed,
    rows: np.ndarray,
    targets: np.ndarray,
    stop: Callable[[float], bool] | None,
) -> int:
    """Train `student` in place on `rows`, whose head rows are `targets[rows]`. Return how many samples it saw."""
    mode, config = feed.mode, job.config
    random = np.random.default_rng(job.seed % 2**64)
    optimiser = Sgd(student, job.recipe)
    scaler = torch.GradScaler(mode.device, init_scale=1024.0, enabled=mode.precision == "float16")
    remembered = torch.empty(len(rows) if teacher else 0, student.head.out_features, device=mode.device)
    steps = config.epochs * len(batch_starts(len(rows), config.batch))
    batches = (
        (epoch, *batch)
        for epoch in range(config.epochs)
        for batch in feed.batches(random.permutation(rows), config.batch)
    )
    samples, loss = 0, torch.zeros(())
    student.train()
    for step, (epoch, read, inputs) in enumerate(batches):
        # The last loss is read only now, so that a GPU works on while the next batch is decoded.
        if not math.isfinite(loss.item()):
            raise diverged(job.recipe)
        if step and stop and stop(step / steps):
            break
        samples += len(read) * (epoch == 0)
        taught = None
        if teacher:
            places = torch.from_numpy(np.searchsorted(rows, read))
            if epoch == 0:
                remembered[places] = teacher(inputs)
            taught = remembered[places]
        if student.training != (len(read) > 1):  # one sample has no batch statistics, so it uses the running ones
            student.train(len(read) > 1)
        with mode.autocast():
            logits = student(inputs)
        loss = local_loss(logits.float(), torch.from_numpy(targets[read]).to(mode.device), taught, job.recipe)
        scaler.scale(loss).backward()
        scaler.step(cast(torch.optim.Optimizer, optimiser))
        scaler.update()
        optimiser.zero_grad()
    return samples


def diverged(recipe: Recipe) -> InputError:
    return InputError(
        f"training reached NaN or infinity at recipe.learning_rate = {recipe.learning_rate}, so no update was made. "
        "Lower the rate"
    )
