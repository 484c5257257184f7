"""A model's head: linear, perhaps on standardised features, perhaps with a hidden layer beside it."""

from collections.abc import Mapping
from typing import Any

PREFIX = "head."
WEIGHT, BIAS = "head.weight", "head.bias"
MEAN, SCALE = "head.mean", "head.scale"
HIDDEN_WEIGHT, HIDDEN_BIAS, OUT_WEIGHT = "head.hidden_weight", "head.hidden_bias", "head.out_weight"


def standardise(head: Mapping[str, Any], features: Any) -> Any:
    return (features - head[MEAN]) * head[SCALE] if MEAN in head else features


def hidden(head: Mapping[str, Any], standard: Any) -> Any:
    return (standard @ head[HIDDEN_WEIGHT].T + head[HIDDEN_BIAS]).clip(min=0)


def logits(head: Mapping[str, Any], features: Any) -> Any:
    """Works alike on NumPy arrays and torch tensors, so training, validation and export share it."""
    standard = standardise(head, features)
    linear = standard @ head[WEIGHT].T + head[BIAS]
    return linear + hidden(head, standard) @ head[OUT_WEIGHT].T if HIDDEN_WEIGHT in head else linear
