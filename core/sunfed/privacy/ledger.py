"""What each sample of a private node has paid, and all that the node may tell of its data.

New samples wait until a noisy test finds enough of them. They then form a batch, and are counted with noise. Every
figure that the node gives or plans by comes from those counts, so that neither its offers nor the times of its uploads
follow the true ones.
"""

import math
from dataclasses import dataclass, field

import msgpack
import numpy as np

from sunfed.config.classes import ClassSettings
from sunfed.config.privacy import CHECKS, PrivacyBudget, PrivacySettings
from sunfed.data.sample_index import TRAIN, Samples, find
from sunfed.privacy import accounting
from sunfed.privacy.noise import Noise
from sunfed.privacy.noisy_moments import NoisyMoments
from sunfed.records import Record
from sunfed.tensors.codec import Tensors

GATE, COUNTING = 0.03, 0.05  # shares of each sample's budget
GATE_SCALES = 8  # of its noise, that the gate's threshold lies above no samples at all
GROWTH = 0.1  # of the data so far, that a batch must add, since each brings as much noise as the first
LEAST_LEFT = 0.1  # a smaller share of the budget is not worth spending
KEPT_GENERATIONS = 2


class Tally(Record):
    """A class's training samples, with noise."""

    waiting: float
    variance: float  # of that
    spent: float = 0.0
    is_due: bool = False  # enough are waiting
    is_named: bool = False  # enough have been


class Batch(Record):
    held_out: float  # as expected from its noisy counts
    checks_rho: float = 0.0


class Accounts(Record):
    serial: int = 0  # rises with each change
    epsilon: float = 0.0
    rho: float = 0.0
    gate_rho: float = 0.0
    gate_noise: float | None = None  # on its threshold. It is secret, and lasts until the gate opens
    counting_rho: float = 0.0  # the most that any batch has paid for the gate and its counts
    count_variance: float = 0.0  # of all batches together
    batches: tuple[Batch, ...] = ()
    tallies: dict[str, Tally] = {}
    passes: tuple[str, int] = ("", 0)  # a generation, and the forward passes made for its next increment


@dataclass
class Ledger:
    accounts: Accounts = field(default_factory=Accounts)
    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    splits: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int8))
    batches: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    is_spent: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int8))  # on statistics
    moments: dict[str, NoisyMoments] = field(default_factory=dict)  # by generation, oldest first

    @classmethod
    def unpack(cls, arrays: Tensors) -> "Ledger":
        accounts, generations = msgpack.unpackb(arrays["accounts"].tobytes())
        moments = {
            generation: NoisyMoments.unpack(
                {name.removeprefix(f"{at}/"): it for name, it in arrays.items() if name.startswith(f"{at}/")}
            )
            for at, generation in enumerate(generations)
        }
        keys, splits, batches, is_spent = (arrays[name].copy() for name in ("keys", "splits", "batches", "is_spent"))
        return cls(Accounts.model_validate(accounts), keys, splits, batches, is_spent, moments)

    def pack(self) -> Tensors:
        packed = np.frombuffer(msgpack.packb([self.accounts.model_dump(), list(self.moments)]), np.uint8)
        arrays = {f"{at}/{name}": it for at, own in enumerate(self.moments.values()) for name, it in own.pack().items()}
        samples = {"keys": self.keys, "splits": self.splits, "batches": self.batches, "is_spent": self.is_spent}
        return arrays | samples | {"accounts": packed}

    # Counting

    def follow(self, epsilon: float) -> None:
        if epsilon != self.accounts.epsilon:
            self._note(epsilon=epsilon, rho=accounting.rho_for(epsilon))

    def admit(
        self,
        samples: Samples,
        classes: tuple[str, ...],
        shares: tuple[float, ...],
        least: PrivacySettings,
        noise: Noise,
    ) -> None:
        """Make a batch of the new samples, if there are enough. A sample pays for this once, however long it waits."""
        if self.accounts.gate_noise is None:
            rho = GATE * self.accounts.rho
            self._note(gate_rho=rho, gate_noise=noise.laplace(accounting.gate_scale(rho)))
        self._enter(samples.keys[find(self.keys, samples.keys) < 0], shares, noise)
        accounts, new = self.accounts, self._among(samples, self.batches == len(self.accounts.batches))
        threshold = self.batch_samples(least) + (accounts.gate_noise or 0.0)
        if len(new.keys) + noise.laplace(accounting.gate_scale(accounts.gate_rho)) < threshold:
            return
        counts = np.bincount(new.training().labels, minlength=len(classes))
        counted = self._count(dict(zip(classes, counts.tolist(), strict=True)), least, noise)
        self._note(
            gate_noise=None,
            counting_rho=max(accounts.counting_rho, accounts.gate_rho + COUNTING * accounts.rho),
            batches=(*accounts.batches, Batch(held_out=max(0.0, counted) * sum(shares) / (1 - sum(shares)))),
        )

    def batch_samples(self, least: PrivacySettings) -> int:
        so_far = sum(it.spent + it.waiting for it in self.accounts.tallies.values() if it.is_named)
        scale = accounting.gate_scale(self.accounts.gate_rho or GATE * self.accounts.rho)
        return round(max(least.upload_samples, GATE_SCALES * scale, GROWTH * so_far))

    def _enter(self, keys: np.ndarray, shares: tuple[float, ...], noise: Noise) -> None:
        """Put samples into the next batch at first sight. One that is away when it closes must not pay for another."""
        if not len(keys):
            return
        # Each sample draws its own split. Filling quotas, or keeping a burst together, would move other samples.
        splits = (np.searchsorted(np.cumsum(shares), noise.uniform(len(keys))) + 1) % (len(shares) + 1)
        self.keys, self.splits = (
            np.concatenate([self.keys, keys]),
            np.concatenate([self.splits, splits.astype(np.int8)]),
        )
        self.batches = np.pad(self.batches, (0, len(keys)), constant_values=len(self.accounts.batches))
        self.is_spent = np.pad(self.is_spent, (0, len(keys)))
        self._note()

    def _count(self, counts: dict[str, int], least: PrivacySettings, noise: Noise) -> float:
        """Return the noisy sum over the classes that are named."""
        accounts, rho = self.accounts, COUNTING * self.accounts.rho
        names, variance = sorted({*counts, *accounts.tallies}), accounting.deviation_for(rho) ** 2
        noisy = noise.added(np.array([counts.get(name, 0) for name in names], float), 1, rho).tolist()
        deviations = accounting.naming_deviations(accounts.epsilon, len(accounts.batches) + 1)
        tallies, named = {}, 0.0
        for name, count, past in zip(names, noisy, noise.normal(len(names)).tolist(), strict=True):
            # A new class gets the noise of the earlier batches too, or its count would tell when it first came.
            unseen = Tally(waiting=past * math.sqrt(accounts.count_variance), variance=accounts.count_variance)
            old = accounts.tallies.get(name, unseen)
            new = old.changed(waiting=old.waiting + count, variance=old.variance + variance)
            is_due = old.is_due or new.waiting >= max(least.class_samples, 1 + deviations * math.sqrt(new.variance))
            tallies[name] = new.changed(is_due=is_due, is_named=old.is_named or is_due)
            named += count * tallies[name].is_named
        self._note(tallies=tallies, count_variance=accounts.count_variance + variance)
        return named

    # Spending

    @property
    def work_rho(self) -> float:
        """What counting has left of each sample's budget. After ε was lowered, that may be nothing."""
        left = self.accounts.rho - self.accounts.counting_rho
        return left if left >= LEAST_LEFT * self.accounts.rho else 0.0

    def named(self, renaming: ClassSettings) -> tuple[str, ...]:
        return tuple(sorted(renaming.names(name for name, it in self.accounts.tallies.items() if it.is_named)))

    def due(self, renaming: ClassSettings) -> dict[str, Tally]:
        tallies = self.accounts.tallies.items() if self.work_rho else ()
        return {name: it for name, it in tallies if it.is_due and renaming.name(name)}

    def due_samples(self, renaming: ClassSettings) -> int:
        return sum(max(1, round(it.waiting)) for it in self.due(renaming).values())

    def unspent(self, samples: Samples) -> Samples:
        """The training samples that can pay for statistics."""
        is_counted = self.batches < len(self.accounts.batches)
        return self._among(samples, is_counted & (self.splits == TRAIN) & (self.is_spent == 0))

    def checkable(self, samples: Samples) -> Samples:
        """The held-out samples that can pay for one more validation."""
        return self._among(samples, (self.splits != TRAIN) & np.isin(self.batches, list(self._checks_left())))

    def held_out(self) -> int:
        return round(sum(self.accounts.batches[at].held_out for at in self._checks_left()))

    def note_passes(self, generation: str, passes: int) -> None:
        self._note(passes=(generation, passes))

    def pay_for_statistics(
        self, samples: Samples, renaming: ClassSettings, generation: str, moments: NoisyMoments
    ) -> None:
        self.is_spent[find(self.keys, samples.keys)] = 1
        others = [item for item in self.moments.items() if item[0] != generation]
        self.moments = dict([*others, (generation, moments)][-KEPT_GENERATIONS:])
        paid = {
            name: Tally(waiting=0, variance=0, spent=it.spent + it.waiting, is_named=True)
            for name, it in self.due(renaming).items()
        }
        self._note(tallies=self.accounts.tallies | paid, passes=("", 0))

    def pay_for_check(self) -> float:
        """Return what it costs each sample."""
        rho, batches = self.work_rho / CHECKS, list(self.accounts.batches)
        for at in self._checks_left():
            batches[at] = batches[at].changed(checks_rho=batches[at].checks_rho + rho)
        self._note(batches=tuple(batches))
        return rho

    def budget(self, least: PrivacySettings, renaming: ClassSettings) -> PrivacyBudget:
        named = [it for name, it in self.accounts.tallies.items() if it.is_named and renaming.name(name)]
        return PrivacyBudget(
            epsilon=self.accounts.epsilon,
            spent_samples=max(0, round(sum(it.spent for it in named))),
            waiting_samples=max(0, round(sum(it.waiting for it in named))),
            checks_left=max(self._checks_left().values(), default=0),
            batch_samples=self.batch_samples(least),
        )

    def _checks_left(self) -> dict[int, int]:
        """By batch, for those that have any."""
        batches = enumerate(self.accounts.batches if self.work_rho else ())
        left = {at: int(CHECKS * (1 - it.checks_rho / self.work_rho) + 1e-9) for at, it in batches if it.held_out >= 1}
        return {at: checks for at, checks in left.items() if checks > 0}

    def _among(self, samples: Samples, chosen: np.ndarray) -> Samples:
        entries = find(self.keys[chosen], samples.keys)
        return samples.where(entries >= 0)._replace(splits=self.splits[chosen][entries[entries >= 0]])

    def _note(self, **fields: object) -> None:
        self.accounts = self.accounts.changed(**fields, serial=self.accounts.serial + 1)
