"""Makes labelled pictures into each node's stream of frames, and the desk's first labels."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from sunfed.data import bursts
from sunfed.data.dataset import UNREADABLE, first_of_each_class
from sunfed.data.images import ImageFolder, ImageReader, class_folders
from sunfed.data.partition import partition
from sunfed.errors import InputError
from sunfed.records import seed_for
from sunfed.units import DAY_S
from sunfed_emulator.scenario import Scenario

FIRST_LABELS = 3  # of each class, where one folder gives both these and the frames
FRAME_S = 1.0  # between the frames of a burst


class Shot(NamedTuple):
    taken_s: float
    path: str
    key: int
    label: str  # which only the desk's answers and the report may use


class Dealt(NamedTuple):
    streams: list[list[Shot]]  # for each node, oldest first
    first_labels: list[Path]
    picture_pixels: int


def deal_frames(scenario: Scenario) -> Dealt:
    train = Path(scenario.task.data or "") / "train"
    if not class_folders(train):
        raise InputError(f"fleet.labelled = false: {train} holds no first labels. Put a few pictures in train/<class>/")
    own = ImageFolder(train, ImageReader())
    if scenario.fleet.data:
        folders = [ImageFolder(Path(folder) / "train", ImageReader()) for folder in scenario.fleet.data]
        shares = [(data, *_grouped(data, scenario.task.per_class)) for data in folders]
        first = np.arange(len(own.labels))
    else:
        rows, groups = _grouped(own, scenario.task.per_class)
        leaders = np.flatnonzero(groups == np.arange(len(rows)))
        seeds = leaders[first_of_each_class(own.labels[rows[leaders]], FIRST_LABELS)]
        first, left = rows[seeds], np.flatnonzero(~np.isin(groups, seeds))
        if not len(left):
            raise InputError(f"fleet.labelled = false: {train} leaves no frames. List the nodes' folders in fleet.data")
        parts = partition(own.labels[rows[left]], groups[left], scenario.fleet.nodes, scenario.task, scenario.seed)
        shares = [(own, rows[left[at]], groups[left[at]]) for at in parts]
    span_s = min(scenario.fleet.frame_days or scenario.days, scenario.days) * DAY_S
    streams = [_stream(*share, span_s, seed_for("frames", scenario.seed, at)) for at, share in enumerate(shares)]
    return Dealt(streams, [Path(own.paths[row]) for row in first], shares[0][0].picture_pixels(shares[0][1]))


def _grouped(data: ImageFolder, per_class: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the readable rows, and the burst of each."""
    rows = first_of_each_class(data.labels, per_class)
    rows = rows[data.identify(rows).keys != UNREADABLE]
    found = data.identify(rows)
    return rows, bursts.groups(found.signatures, found.times_s, data.labels[rows], data.series(rows))


def _stream(data: ImageFolder, rows: np.ndarray, groups: np.ndarray, span_s: float, seed: int) -> list[Shot]:
    """Bursts come in a random order, evenly spaced."""
    _, group = np.unique(groups, return_inverse=True)
    count, seen = group.max(initial=-1) + 1, dict[int, int]()
    start_s, shots = np.random.default_rng(seed).permutation(count) * span_s / max(count, 1), []
    for row, burst, key in zip(rows.tolist(), group.tolist(), data.identify(rows).keys.tolist(), strict=True):
        seen[burst] = seen.get(burst, -1) + 1
        shots.append(
            Shot(float(start_s[burst]) + seen[burst] * FRAME_S, data.paths[row], key, data.classes[data.labels[row]])
        )
    return sorted(shots)
