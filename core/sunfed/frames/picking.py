"""Chooses the frames that are most worth a person's label."""

from collections.abc import Iterator

import numpy as np

from sunfed.config.review import Reason
from sunfed.frames.judging import judge
from sunfed.records import seed_for
from sunfed.runtime.arrays import unit
from sunfed.storage.frame_log import Frame
from sunfed.tensors import head
from sunfed.tensors.codec import Tensors

TURNS: tuple[Reason, ...] = ("unlike", "rare", "unsure", "rare", "random")
# These events are sent only at random. A draw from what the other rules had left would miss the hard cases.
KEPT_FOR_SCORE_ONE_IN = 10
STRANGE_SHARE, FEWEST_STRANGE, NEIGHBOURS = 0.05, 8, 3
SAME_SCENE = 0.9  # the cosine above which a frame tells little more than one that was sent


class Picker:
    """`frames` are of events that have not been asked about, and `asked` has the features of those that were."""

    def __init__(self, weights: Tensors, frames: list[Frame], features: np.ndarray, asked: np.ndarray) -> None:
        self._frames, self._judged, self._points = frames, judge(weights, features), unit(features)
        self._events = np.array([frame.event for frame in frames])
        self._labels = weights.get(head.COUNTS, np.zeros(len(weights[head.BIAS]))).astype(np.float64)
        self._open = np.ones(len(frames), bool)
        self._kept = np.array(
            [seed_for("score", it) % KEPT_FOR_SCORE_ONE_IN == 0 for it in self._events.tolist()], bool
        )
        self._nearest_asked = (self._points @ unit(asked).T).max(axis=1, initial=0)

    def picks(self, first_turn: int, seed: int) -> Iterator[tuple[Frame, Reason]]:
        """Yield frames of different events, until there are no more."""
        random, turn = np.random.default_rng(seed), first_turn
        while self._open.any():
            reason, turn = TURNS[turn % len(TURNS)], turn + 1
            kept, free = np.flatnonzero(self._open & self._kept), np.flatnonzero(self._open & ~self._kept)
            if len(kept) and (reason == "random" or not len(free)):
                event = random.choice(np.unique(self._events[kept]))
                reason, at = "random", random.choice(kept[self._events[kept] == event])
            else:
                reason = "unsure" if reason == "random" else reason
                fresh = free[self._nearest_asked[free] < SAME_SCENE]
                rule = {"unlike": self._unlike, "rare": self._rare, "unsure": self._unsure}[reason]
                at = rule(fresh if len(fresh) else free)
            self._open &= self._events != self._events[at]
            self._nearest_asked = np.maximum(self._nearest_asked, self._points @ self._points[at])
            yield self._frames[at], reason

    def _unsure(self, among: np.ndarray) -> int:
        top = np.sort(self._judged.logits[among], axis=1)[:, -2:]
        return among[np.argmin(top[:, -1] - top[:, 0])]

    def _rare(self, among: np.ndarray) -> int:
        """A frame that is taken for the class with the fewest labels."""
        best = self._judged.best[among]
        rarest = best[np.argmin(self._labels[best])]
        self._labels[rarest] += 1
        among = among[best == rarest]
        return among[np.argsort(self._judged.score[among])[len(among) // 2]]

    def _unlike(self, among: np.ndarray) -> int:
        """Of the strangest frames, one that has its like in other events: a lone oddity is mostly a bad frame."""
        strange = among[np.argsort(self._judged.fit[among] + self._nearest_asked[among], kind="stable")]
        strange = strange[: max(FEWEST_STRANGE, int(STRANGE_SHARE * len(among)))]
        if (self._judged.fit[strange] < 0).any():
            strange = strange[self._judged.fit[strange] < 0]
        likeness = self._points[strange] @ self._points[strange].T
        likeness[self._events[strange][:, None] == self._events[strange]] = 0
        return strange[
            np.argmax(np.sort(likeness, axis=1)[:, -NEIGHBOURS:].mean(axis=1) - self._nearest_asked[strange])
        ]
