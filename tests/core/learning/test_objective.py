from math import log

import numpy as np
import pytest
import torch
from torch.nn import functional

from sunfed.config.methods import Recipe
from sunfed.learning.objective import descend, distillation_gradient, logit_adjustment, logit_gradient
from sunfed.strategies.base import Strategy
from sunfed.strategies.table import STRATEGIES
from sunfed.tensors.deltas import is_statistic

BOTH = pytest.mark.parametrize("xp", [np, torch], ids=["numpy", "torch"])
# At temperature 2 these soften to (3/4, 1/4) and (1/5, 4/5). Unsoftened, the student's are (9/10, 1/10).
STUDENT, TEACHER = [[log(9), 0.0]], [[0.0, log(16)]]


@BOTH
def test_equation_5_by_hand(xp):
    gradient = distillation_gradient(xp, xp.asarray(STUDENT), xp.asarray(TEACHER), 2.0)
    assert gradient[0].tolist() == pytest.approx([0.275, -0.275])  # (3/4 - 1/5) / 2


@BOTH
def test_equation_6_by_hand(xp):
    recipe, wanted = Recipe(temperature=2, distill_weight=0.5), xp.asarray([[1.0, 0.0]])
    alone = logit_gradient(xp, xp.asarray(STUDENT), wanted, 0, None, recipe)
    taught = logit_gradient(xp, xp.asarray(STUDENT), wanted, 0, xp.asarray(TEACHER), recipe)
    assert alone[0].tolist() == pytest.approx([-0.1, 0.1], abs=1e-6)  # 9/10 - 1
    assert taught[0].tolist() == pytest.approx([0.0375, -0.0375], abs=1e-6)  # -0.1 + 0.5 * 0.275


def test_the_gradient_is_autograds_of_the_papers_loss():
    random = torch.Generator().manual_seed(0)
    logits, taught, adjustment = 30 * torch.randn(3, 7, 5, generator=random, dtype=torch.float64)
    targets = torch.arange(7) % 5
    softened = [functional.log_softmax(scores / 4, dim=1) for scores in (logits.requires_grad_(), taught)]
    loss = functional.cross_entropy(logits + adjustment, targets, reduction="sum")
    (loss + 0.5 * functional.kl_div(*softened, reduction="sum", log_target=True)).backward()
    ours = logit_gradient(torch, logits.detach(), functional.one_hot(targets), adjustment, taught, Recipe())
    torch.testing.assert_close(ours, logits.grad)


@BOTH
def test_two_steps_with_momentum_by_hand(xp):
    weight, velocity = xp.asarray([1.0]), xp.asarray([0.0])
    for gradient in (2.0, 1.0):
        descend(weight, velocity, gradient, Recipe(learning_rate=0.1, momentum=0.9))
    assert float(weight[0]) == pytest.approx(1 - 0.1 * 2 - 0.1 * (0.9 * 2 + 1))


class Balanced(Strategy):
    def logit_offsets(self, class_counts):
        return np.log1p(class_counts)


def test_logits_are_adjusted_only_by_a_strategy_that_asks_for_it(created, make_job, monkeypatch):
    card, targets = created("vit", "staged")[1], np.array([0, 0, 0, 2])

    def adjustment(course, pretrained):
        return logit_adjustment(make_job(card.changed(pretrained=pretrained), Recipe(course=course)), targets, 3)

    assert not any(adjustment(course, pretrained).any() for course in ("staged", "fedavg") for pretrained in (0, 1))
    monkeypatch.setitem(STRATEGIES, "fedavg", Balanced)
    assert adjustment("fedavg", False).tolist() == pytest.approx([log(4), 0, log(2)])


def test_a_strategy_that_corrects_gradients_as_fedprox_does_stays_nearer_its_start(
    created, engine, images, make_job, monkeypatch
):
    recipe, card, model = created("resnet", "fedavg")
    job = make_job(card, recipe.changed(learning_rate=0.001, momentum=0), epochs=2)

    def distance(strategy):
        monkeypatch.setitem(STRATEGIES, "fedavg", strategy)
        after = engine.train(job, model, images, np.arange(48))[0]
        return np.sqrt(sum(np.square(after[name] - model[name]).sum() for name in after if not is_statistic(name)))

    def fedprox(mu):
        class FedProx(Strategy):
            def correct_gradient(self, name, gradient, weight, start):
                return gradient + mu * (weight - start)

        return FedProx

    plain = distance(Strategy)
    assert distance(fedprox(0)) == pytest.approx(plain, rel=1e-4)
    assert 0 < distance(fedprox(500)) < 0.75 * plain
