"""One node's gradient for the head's hidden layer. It needs NumPy alone, so a round of it never starts torch."""

import numpy as np

from sunfed.tensors import head
from sunfed.tensors.codec import Tensors

INPUT_DROPOUT, HIDDEN_DROPOUT, LABEL_SMOOTHING = 0.2, 0.3, 0.1


def draw(
    targets: np.ndarray, fleet_counts: np.ndarray, limit: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Choose samples, and weigh them so that every class counts alike once the fleet's gradients are summed."""
    own = np.bincount(targets, minlength=len(fleet_counts))
    share = own / np.maximum(np.maximum(fleet_counts, own), 1)
    chance = (share / np.maximum(own, 1))[targets]
    chosen = np.sort(random.choice(len(targets), min(limit, len(targets)), replace=False, p=chance / chance.sum()))
    drawn = np.bincount(targets[chosen], minlength=len(own))
    return chosen, (share / np.maximum(drawn, 1))[targets[chosen]].astype(np.float32)


def gradient(
    weights: Tensors, features: np.ndarray, targets: np.ndarray, importance: np.ndarray, random: np.random.Generator
) -> Tensors:
    """Of the weighted mean of the smoothed cross-entropy. The linear part stays as the statistics made it."""
    standard = head.standardise(weights, features)
    logits = head.linear(weights, standard)
    standard *= dropout(standard.shape, INPUT_DROPOUT, random)
    kept = dropout((len(features), len(weights[head.HIDDEN_BIAS])), HIDDEN_DROPOUT, random)
    hidden = head.hidden(weights, standard) * kept
    logits += hidden @ weights[head.OUT_WEIGHT].T
    error = np.exp(logits - logits.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error -= LABEL_SMOOTHING / error.shape[1]
    error[np.arange(len(targets)), targets] -= 1 - LABEL_SMOOTHING
    error *= (importance / importance.sum())[:, None]
    back = error @ weights[head.OUT_WEIGHT] * kept * (hidden > 0)
    return {
        head.HIDDEN_WEIGHT: back.T @ standard,
        head.HIDDEN_BIAS: back.sum(axis=0),
        head.OUT_WEIGHT: error.T @ hidden,
    }


def dropout(shape: tuple[int, ...], rate: float, random: np.random.Generator) -> np.ndarray:
    cut = round(256 * rate)  # a random byte is several times cheaper than a random float
    return (random.integers(256, size=shape, dtype=np.uint8) >= cut) * np.float32(256 / (256 - cut))
