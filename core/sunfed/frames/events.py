"""Joins the frames of a burst into one event, as they arrive, and says what the event counts as."""

import math
from collections.abc import Mapping

import numpy as np

from sunfed.data.bursts import COPY, FASTEST_FRAME_S, SAME_BACKGROUND, UNRELATED, VISIT_S
from sunfed.data.signatures import appearance
from sunfed.storage.frame_log import Frame, FrameLog

NEIGHBOURS = 4  # on each side in time
LONGEST_BURST_S = 60.0  # later frames join it only while they show the same, so a time-lapse is not all one event


def event_of(frame: Frame, log: FrameLog, burst_s: float) -> int:
    """Files that are copied in all have one time, so there the frames must look alike too."""
    near = [it for it in log.near(frame.camera, frame.taken_s, burst_s, NEIGHBOURS) if _gap_s(frame, it) <= burst_s]
    if near:
        signatures = np.frombuffer(b"".join(it.signature for it in (frame, *near)), np.uint8)
        points = appearance(signatures.reshape(len(near) + 1, -1))[1]
        distances = np.linalg.norm(points[1:] - points[0], axis=1).tolist()
        for distance, other in sorted(zip(distances, near, strict=True), key=lambda pair: pair[0]):
            is_same, span_s = other.label == frame.label, abs(frame.taken_s - log.start_s(other.event))
            by_camera, is_apart = None not in (frame.camera_s, other.camera_s), _gap_s(frame, other) >= FASTEST_FRAME_S
            # Any two signs will do: the camera's own times, a gap that copying would not leave, and likeness.
            # Near-copies need no other, and may well lie on both sides of the line between two classes.
            is_burst = by_camera + is_apart + (is_same or distance < UNRELATED) >= 2 or distance < COPY
            is_unchanged = is_same and distance < SAME_BACKGROUND
            if (is_burst and span_s <= LONGEST_BURST_S) or (is_unchanged and span_s <= VISIT_S):
                return other.event
    return log.begin_event(frame.taken_s)


def label_of(votes: Mapping[str, float], usual: Mapping[str, int]) -> str:
    """An animal is often in only some frames of its burst, so a class weighs less the more usual it is here."""
    total = sum(usual.values())
    return max(sorted(votes), key=lambda label: votes[label] / math.sqrt(usual.get(label, 0) + 0.1 * total + 1))


def _gap_s(one: Frame, other: Frame) -> float:
    if one.camera_s is None or other.camera_s is None:
        return abs(one.taken_s - other.taken_s)
    return abs(one.camera_s - other.camera_s)
