"""A model's head: linear, perhaps on standardised features, perhaps with a hidden layer beside it."""

from collections.abc import Mapping
from typing import Any

PREFIX = "head."
WEIGHT, BIAS = "head.weight", "head.bias"
MEAN, SCALE = "head.mean", "head.scale"
HIDDEN_WEIGHT, HIDDEN_BIAS, OUT_WEIGHT = "head.hidden_weight", "head.hidden_bias", "head.out_weight"
TRAINED = (HIDDEN_WEIGHT, HIDDEN_BIAS, OUT_WEIGHT)
COUNTS = "class_counts"  # beside a head: the fleet's samples of each class
# For telling a stranger: the direction of each class's mean, and the cosine to it below which a sample is none of it.
CENTRES, LEAST_COSINE = "head.centres", "head.least_cosine"
GRADIENT_WEIGHT = "gradient@weight"  # beside its gradient


def standardise(head: Mapping[str, Any], features: Any) -> Any:
    return (features - head[MEAN]) * head[SCALE] if MEAN in head else features


def linear(head: Mapping[str, Any], standard: Any) -> Any:
    return standard @ head[WEIGHT].T + head[BIAS]


def hidden(head: Mapping[str, Any], standard: Any) -> Any:
    return (standard @ head[HIDDEN_WEIGHT].T + head[HIDDEN_BIAS]).clip(min=0)


def logits(head: Mapping[str, Any], features: Any) -> Any:
    """Works alike on NumPy arrays and torch tensors, so training, validation and export share it."""
    standard = standardise(head, features)
    direct = linear(head, standard)
    return direct + hidden(head, standard) @ head[OUT_WEIGHT].T if HIDDEN_WEIGHT in head else direct
