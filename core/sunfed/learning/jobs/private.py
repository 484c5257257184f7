"""The jobs of a node with `privacy.epsilon`. All that they return is noisy, but for the digests of local records."""

import math
from pathlib import Path

import numpy as np

from sunfed.config.privacy import PrivacyBudget
from sunfed.config.task import Shard
from sunfed.data.disclosure import DisclosureLog
from sunfed.data.sample_index import VALIDATION, Samples
from sunfed.errors import InputError
from sunfed.learning.features.cache import keep_generations
from sunfed.learning.jobs import check, scan
from sunfed.learning.jobs.context import JobContext
from sunfed.learning.jobs.node_data import forget_unreadable
from sunfed.learning.schedule import Stop
from sunfed.privacy.accounting import deviation_for
from sunfed.privacy.ledger import Ledger
from sunfed.privacy.ledger_file import LedgerFile
from sunfed.privacy.noise import Noise
from sunfed.privacy.noisy_moments import NoisyMoments
from sunfed.protocol.jobs import DataSummary, GenerationUploads, ScanData, WorkJob, WorkResult
from sunfed.records import seed_for
from sunfed.runtime.arrays import one_blas_thread
from sunfed.tensors.codec import CLASSES, Tensors, pack_names

LEAST_DEVIATIONS = 3  # of its noise, that a count of held-out samples must reach to be worth sending


class _Books:
    """A node's ledger during one job. An emulated node's is a blob, so that a run resumes as it was saved."""

    def __init__(self, context: JobContext, job: ScanData | WorkJob, shard: Shard | None) -> None:
        self._context, self._job, config = context, job, context.worker_config
        self._file: LedgerFile | None = None
        self.index, self.noise = job.stock.ledger, Noise()
        if config.emulated:
            self._digest = job.stock.privacy_ledger
            ledger: Ledger | None = Ledger.unpack(context.read(self._digest)) if self._digest else Ledger()
            seed = seed_for(config.seed, shard.index if shard else context.folder.name, job.kind, self._digest)
            self.noise = Noise(np.random.default_rng(seed).bytes)
        else:
            self._file = LedgerFile(context.folder.parent, Path(config.key_file) if config.key_file else None)
            self._digest, ledger = None, self._file.load()
        assert job.privacy.epsilon
        self.is_lost, self.ledger = ledger is None, ledger or Ledger()
        self._serial = self.ledger.accounts.serial
        self.ledger.follow(job.privacy.epsilon)

    def budget(self) -> PrivacyBudget:
        return self.ledger.budget(self._job.privacy, self._job.classes).changed(is_lost=self.is_lost)

    def close(self) -> DataSummary:
        """Make what was paid durable, and only then sum up the data."""
        ledger, job, budget = self.ledger, self._job, self.budget()
        if self.is_lost:  # what it has sent still counts at the coordinator
            known = job.stock if job.stock.privacy else DataSummary()
            return known.changed(releasable=0, backlog=0, unseen=0, privacy=budget)
        if ledger.accounts.serial != self._serial and self._file:
            self._file.save(ledger)
        elif ledger.accounts.serial != self._serial:
            self._digest = self._context.keep(ledger.pack()).digest
        due, held_out = ledger.due_samples(job.classes), ledger.held_out()
        return DataSummary(
            samples=max(due, budget.spent_samples + budget.waiting_samples),
            held_out=held_out,
            classes=ledger.named(job.classes),
            ledger=self.index,
            books=tuple(map(self._uploads, reversed(ledger.moments))),
            releasable=due,
            backlog=due,
            unseen=max(min(due, 1), due - ledger.accounts.passes[1]),
            unseen_held_out=held_out,
            privacy=budget,
            privacy_ledger=self._digest,
        )

    def _uploads(self, generation: str) -> GenerationUploads:
        context, moments = self._context, self.ledger.moments[generation]
        samples = round(moments.spread[0])
        for known in self._job.stock.books if self._job.stock.privacy else ():
            is_current = (known.generation, known.samples) == (generation, samples)
            if is_current and known.statistics and context.is_intact(known.statistics.digest):
                return known
        with one_blas_thread():
            statistics = context.write(moments.sketch().pack())
        releases = context.write(DisclosureLog().pack()).digest
        return GenerationUploads(generation=generation, releases=releases, statistics=statistics, samples=samples)


def count(context: JobContext, job: ScanData, shard: Shard | None) -> DataSummary:
    books = _Books(context, job, shard)
    if job.held_out and not books.is_lost:  # otherwise the course has no work that the budget could cover
        books.index = scan.indexed(context, job, shard)
        samples, classes = context.samples(shard, books.index), context.dataset("train").classes
        books.ledger.admit(samples, classes, job.held_out, job.privacy, books.noise)
    return books.close()


def work(context: JobContext, job: WorkJob, shard: Shard | None, stop: Stop | None) -> WorkResult:
    books = _Books(context, job, shard)
    if refusal := books.budget().refusal(job.work):
        raise InputError(refusal)
    return {"statistics": _statistics, "check": _check}[job.work](context, job, shard, stop, books)


def _statistics(context: JobContext, job: WorkJob, shard: Shard | None, stop: Stop | None, books: _Books) -> WorkResult:
    """An increment covers all that is due or nothing, since with a limit one sample would push out another."""
    ledger, backbone, added = books.ledger, job.models["backbone"], 0
    if due := ledger.due_samples(job.classes):
        classes = tuple(sorted(job.classes.names(ledger.due(job.classes))))
        samples = _of_classes(context, ledger.unspent(context.samples(shard, books.index)), classes)
        keep_generations(context.cache_root(shard), {backbone.model})
        features = context.features(job.card, backbone, shard)
        before = ledger.accounts.passes[1] if ledger.accounts.passes[0] == backbone.model else 0
        share = (before + job.max_samples) / due
        samples = samples.where(np.arange(len(samples.rows)) < share * len(samples.rows))
        slabs = [(values.astype(np.float16), samples.labels[at]) for at, values in features.slabs(samples, stop)]
        if features.stopped or share < 1:
            passes = min(features.computed, job.max_samples) if features.stopped else job.max_samples
            ledger.note_passes(backbone.model, min(before + passes, due - 1))
        else:
            moments = ledger.moments.get(backbone.model) or NoisyMoments.empty(job.card.features)
            with one_blas_thread():
                added = max(1, round(moments.add(slabs, classes, ledger.work_rho, books.noise).sum()))
            ledger.pay_for_statistics(samples, job.classes, backbone.model, moments)
        books.index = forget_unreadable(context, books.index, features)
    summary = books.close()
    sent = next((it.statistics for it in summary.books if it.generation == backbone.model), None)
    return WorkResult(update=None if summary.backlog else sent, samples=added, stock=summary)


def _check(context: JobContext, job: WorkJob, shard: Shard | None, stop: Stop | None, books: _Books) -> WorkResult:
    """It sends no ranges. With too few passes, each sample takes part by its own draw."""
    ledger, classes = books.ledger, books.ledger.named(job.classes)
    samples = ledger.checkable(context.samples(shard, books.index))
    if job.max_samples < ledger.held_out():
        samples = samples.where(books.noise.uniform(len(samples.rows)) < job.max_samples / ledger.held_out())
    sources = check.sources(context, job, shard)
    hits, books.index = check.count(context, job, sources, samples, stop)
    if any(source.stopped for source in sources.values()):  # how far it came depends on all the samples
        return WorkResult(update=None, samples=0)
    labels = context.dataset("train").targets(classes, samples.rows)
    seen = (hits >= 0).all(axis=0) & (labels >= 0)
    # Each sample falls into one cell: by class, by which of the two models is right, and by split.
    cells = np.zeros((len(classes), 2, 2, 2))
    np.add.at(cells, (labels[seen], hits[0, seen], hits[-1, seen], samples.splits[seen] - VALIDATION), 1)
    rho = ledger.pay_for_check()
    is_one_model = len(set(check.models(job))) == 1
    report = _report(books.noise.added(cells, 1, rho), deviation_for(rho), is_one_model, classes)
    summary = books.close()
    return WorkResult(update=context.write(report), samples=round(float(report["counts"][:, 0].sum())), stock=summary)


def _report(cells: np.ndarray, deviation: float, is_one_model: bool, classes: tuple[str, ...]) -> Tensors:
    """In the form of exact counts, with the variance of the noise on each count of hits."""
    if is_one_model:  # it cannot disagree with itself, so those cells hold noise alone
        cells[:, 0, 1] = cells[:, 1, 0] = 0
    variance = deviation**2 * (1 if is_one_model else 2)
    samples = cells.sum(axis=(1, 2))
    samples *= samples >= LEAST_DEVIATIONS * math.sqrt(2 * variance)
    hits = [part.sum(axis=1).clip(0, samples) for part in (cells[:, 1], cells[:, :, 1])]
    squares = np.clip(cells[:, 0, 1, 0] + cells[:, 1, 0, 0], np.abs(hits[0] - hits[1])[:, 0], samples[:, 0])
    kept = np.flatnonzero(samples.any(axis=1))
    return {
        CLASSES: pack_names([classes[at] for at in kept]),
        "counts": np.abs(np.stack([samples, *hits], axis=1)[kept]).astype(np.float32),
        "squares": np.abs(squares[kept]).astype(np.float32),
        "noise": np.asarray(variance, np.float32),
    }


def _of_classes(context: JobContext, samples: Samples, classes: tuple[str, ...]) -> Samples:
    """Their labels become positions in `classes`."""
    labels = context.dataset("train").targets(classes, samples.rows)
    return samples._replace(labels=labels).where(labels >= 0)
