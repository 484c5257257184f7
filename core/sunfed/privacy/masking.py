"""Hides a small change of a node's samples among larger ones, without any record of what was sent before.

A node that has lost its state, or was restored from a backup, cannot tell how near its next upload lies to an earlier
one. So each upload has a random part, which is drawn anew whenever one sample changes. The same samples always give the
same draw, so repeating an upload does not average it away. This is no differential privacy.
"""

import hashlib

import numpy as np

from sunfed.config.privacy import PrivacySettings
from sunfed.data.sample_index import Samples
from sunfed.tensors.moments import Moments

MOST_DECOYS = 1 / 8  # of the samples that they are mixed with; more would cost small nodes their accuracy
MOST_LEFT_OUT = 1 / 8
FEWEST_TO_LEAVE_OUT = 32  # fewer have none to spare
RIDGE = 0.1  # so that decoys also vary in the directions that few samples do not span


def secret_generator(keys: np.ndarray, labels: np.ndarray, seed: int = 0) -> np.random.Generator:
    """Only someone who has every one of these samples can repeat its draws."""
    order = np.argsort(keys)
    content = keys[order].tobytes() + labels[order].astype(np.int64).tobytes() + str(seed).encode()
    return np.random.default_rng(int.from_bytes(hashlib.sha256(content).digest(), "little"))


def with_decoys(moments: Moments, settings: PrivacySettings, random: np.random.Generator) -> Moments:
    """Add made-up samples that vary as the real ones do. Two large uploads have as many as the hold-back."""
    if not (samples := int(moments.counts.sum())):
        return moments
    scatter = moments.scatter()
    deviation = np.sqrt(scatter.diagonal().clip(min=0) / samples)
    unit = np.where(deviation > 0, deviation, 1)
    root = _root(scatter / samples / np.outer(unit, unit))

    def decoys(count: int) -> np.ndarray:
        return random.standard_normal((count, len(root))) @ root.T * deviation

    # The sum of k decoys is one decoy times √k.
    in_class = np.minimum(settings.class_samples / 2, MOST_DECOYS * moments.counts)
    sums = moments.sums + np.sqrt(in_class)[:, None] * decoys(len(in_class))
    added = decoys(int(min(settings.upload_samples / 2, MOST_DECOYS * samples)))
    scatter = (scatter + added.T @ added) * samples / (samples + len(added))
    return Moments.about_means(moments.classes, moments.counts, sums, scatter)


def kept_of(samples: Samples, cells: np.ndarray, settings: PrivacySettings) -> np.ndarray:
    """Choose among `samples`, or groups of them, leaving out a few from each of their `cells`, such as a class."""
    sizes = np.bincount(cells)[cells]
    chance = np.minimum(settings.class_samples / 2 / sizes, MOST_LEFT_OUT) * (sizes >= FEWEST_TO_LEAVE_OUT)
    return secret_generator(samples.keys, samples.labels).random(len(cells)) >= chance


def _root(correlation: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.cholesky((1 - RIDGE) * correlation + RIDGE * np.eye(len(correlation)))
    except np.linalg.LinAlgError:  # features that do not vary leave only rounding error
        return np.eye(len(correlation))
