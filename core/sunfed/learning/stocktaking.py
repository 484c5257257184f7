"""A node's jobs over its own samples: counting them, summing their statistics, and the head's gradient."""

import logging
import math
from pathlib import Path

import numpy as np

from sunfed import head, staging
from sunfed.deltas import make_update
from sunfed.errors import InputError, PeerError
from sunfed.jobs import Book, Descend, Gather, Stock, Survey, Worked
from sunfed.learning import head_gradient
from sunfed.learning.cache import FeatureCache, keep_generations
from sunfed.learning.data import UNREADABLE
from sunfed.learning.features import Features
from sunfed.learning.images import class_folders
from sunfed.learning.ledger import Ledger, Samples
from sunfed.learning.releases import NEVER, Change, Releases, next_change
from sunfed.learning.schedule import Stop
from sunfed.learning.workshop import Workshop
from sunfed.moments import Moments
from sunfed.runtime.arrays import one_blas_thread
from sunfed.task import NO_DATA, Shard, TaskSettings, folder_fault
from sunfed.tensors import CLASSES, unpack_names

log = logging.getLogger(__name__)

KEPT_BOOKS = 2  # the generation that serves, and the one that may follow it
FOLDER_TASKS = ("folder", "cifar10")


def survey(shop: Workshop, job: Survey, shard: Shard | None) -> Stock:
    task = shop.bench.task
    _require_data(task, filled=bool(job.stock.classes) and task.name in FOLDER_TASKS)
    data, rows = shop.dataset("train"), shop.rows(shard)
    for warning in staging.lookalikes(data.classes) if shard is None else ():
        log.warning("%s", warning)
    if not job.held_out:
        labels = data.labels[data.usable(rows)]
        _require_data(task, filled=len(labels) < len(rows))
        classes = tuple(data.classes[label] for label in np.unique(labels))
        return Stock(samples=len(labels), classes=classes, books=job.stock.books)  # what was released stays known
    digest = job.stock.ledger if _is_intact(shop, job.stock.ledger) else None
    old = shop.ledger(digest)
    if (ledger := old.extended(data, rows, job.held_out)) is not old:
        _require_data(task, filled=UNREADABLE in ledger.keys)
        digest = shop.keep(ledger.pack()).digest
    books = (_mended(shop, book) for book in job.stock.books if _is_intact(shop, book.releases))
    stock = restock(shop, shard, digest, tuple(books), job.features)
    if stock.held_back != job.stock.held_back and stock.held_back:
        log.info("Held back until they have more new samples: %s", ", ".join(stock.held_back[:20]))
    return stock


def restock(
    shop: Workshop, shard: Shard | None, ledger: str | None, books: tuple[Book, ...], width: int | None
) -> Stock:
    """`width` is the number of features, if the model has generations."""
    classes, samples = shop.dataset("train").classes, shop.samples(shard, ledger)
    training, held_out = samples.training(), samples.held_out()
    stock = Stock(
        samples=len(training.rows),
        held_out=len(held_out.rows),
        classes=tuple(classes[label] for label in np.unique(samples.labels)),
        ledger=ledger,
        books=books,
    )
    if not width:
        return stock
    change = first = next_change(Releases(), training, classes, lambda keys: np.zeros(len(keys), bool), math.inf)
    unseen_held_out, lost = len(held_out.rows), 0
    if books:
        cache, releases = shop.cache(shard, books[0].generation, width), _releases(shop, books[0])
        change = next_change(releases, training, classes, cache.has, math.inf)
        lost = len(_lost(cache, releases, training, classes).rows)
        unseen_held_out -= int(cache.has(held_out.keys).sum())
    return stock.changed(
        releasable=first.size,
        backlog=change.size + lost,
        unseen=change.unseen + lost,
        unseen_held_out=unseen_held_out,
        held_back=change.held_back,
    )


def gather(shop: Workshop, job: Gather, shard: Shard | None, stop: Stop | None) -> Worked:
    generation, width, ledger = job.backbone.model, job.card.features, job.stock.ledger
    others = tuple(book for book in job.stock.books if book.generation != generation)[: KEPT_BOOKS - 1]
    book = _opened(shop, job.stock.books, generation)
    keep_generations(shop.cache_root(shard), {generation, *(other.generation for other in others)})
    features, releases = shop.features(job.card, job.backbone, shard), _releases(shop, book)
    classes, released = shop.dataset("train").classes, 0
    if features.cache:
        keys = shop.samples(shard, ledger).keys
        features.cache.prune(np.concatenate([keys, releases.keys[releases.removed == NEVER]]))
        features.cache.make_room(int((~features.is_cached(keys)).sum()))
    while True:
        allowed = 0 if features.stopped else max(0, job.max_samples - features.computed)
        change = next_change(releases, shop.samples(shard, ledger).training(), classes, features.is_cached, allowed)
        if not change.size:
            break
        old = book.statistics.digest if book.statistics and not change.afresh else None
        moments = Moments.unpack(shop.read(old), width) if old else Moments.empty(width)
        if _summed(moments, change, features, stop):
            statistics, released = shop.write(moments.pack()), change.size
            book = book.changed(releases=shop.write(change.after.pack()).digest, statistics=statistics)
            break
        # What was computed is cached, so plan again around what could not be read or finished.
        ledger = forget_unreadable(shop, ledger, features)
    if features.cache and not features.stopped:
        lost = _lost(features.cache, _releases(shop, book), shop.samples(shard, ledger).training(), classes)
        affordable = lost.where(np.arange(len(lost.rows)) < job.max_samples - features.computed)
        for at, _ in features.slabs(affordable, stop):
            if not features.is_cached(affordable.keys[at]).all():  # the disk takes no more
                break
        ledger = forget_unreadable(shop, ledger, features)
    stock = restock(shop, shard, ledger, (book, *others), width)
    # With nothing new, the coordinator was asking for statistics that it lacks, unless work was left undone.
    return Worked(update=book.statistics if released or not stock.backlog else None, samples=released, stock=stock)


def descend(shop: Workshop, job: Descend, shard: Shard | None) -> Worked:
    """Use only samples that the statistics already cover, so that the hold-back holds here too."""
    weights, data = shop.model(job.head), shop.dataset("train")
    book = next((book for book in job.stock.books if book.generation == job.generation), None)
    samples, cache = (
        shop.samples(shard, job.stock.ledger).training(),
        shop.cache(shard, job.generation, job.card.features),
    )
    targets = data.targets(unpack_names(weights[CLASSES]), samples.rows)
    covered = (_releases(shop, book) if book else Releases()).covers(samples, data.classes)
    usable = np.flatnonzero(covered & cache.has(samples.keys) & (targets >= 0))
    if len(usable) < staging.MIN_UPLOAD_SAMPLES:
        raise InputError(
            f"the head needs the cached features of {staging.MIN_UPLOAD_SAMPLES} samples, and {len(usable)} are here. "
            "Raise compute.cache_mb, or make room on the disk"
        )
    random = np.random.default_rng(job.seed)
    fleet_counts = weights.get(head.COUNTS, np.zeros(len(weights[head.BIAS]), np.int64))
    chosen, importance = head_gradient.draw(targets[usable], fleet_counts, staging.HEAD_SAMPLES, random)
    features = cache.read(samples.keys[usable[chosen]])
    gradient = head_gradient.gradient(weights, features, targets[usable[chosen]], importance, random)
    zeros = {name: np.zeros_like(values) for name, values in gradient.items()}
    update, residual = make_update(zeros, gradient, {}, job.int8, shop.read(job.residual) if job.residual else {})
    update[head.GRADIENT_WEIGHT] = np.asarray(min(float(importance.sum()), len(fleet_counts)))
    return Worked(update=shop.write(update), samples=len(chosen), residual=shop.keep(residual) if residual else None)


def forget_unreadable(shop: Workshop, ledger: str | None, features: Features) -> str | None:
    if not len(features.unreadable):
        return ledger
    _require_data(shop.bench.task, filled=True)
    entries: Ledger = shop.ledger(ledger).without(features.unreadable)
    features.unreadable = features.unreadable[:0]
    return shop.keep(entries.pack()).digest


def _require_data(task: TaskSettings, filled: bool) -> None:
    """A disk that is away must not pass for deleted or damaged files. It may leave an empty folder behind."""
    if task.data is None:
        return
    folder, fault = Path(task.data), folder_fault(task.data)
    if (
        filled
        and not fault
        and not any(class_folders(folder / "train") if task.name in FOLDER_TASKS else folder.iterdir())
    ):
        fault = f"the training data in {folder} has gone. Mount its disk, or put the data back"
    if fault:
        raise InputError(f"{NO_DATA}: {fault}")


def _summed(moments: Moments, change: Change, features: Features, stop: Stop | None) -> bool:
    """Apply the change, and say whether all of it went in."""
    done = 0
    for sign, samples in ((1, change.add), (-1, change.remove)):
        for at, values in features.slabs(samples, stop):
            with one_blas_thread():
                moments.add(Moments.of(values, samples.labels[at], change.after.classes), sign)
            done += len(at)
    return done == len(change.add.rows) + len(change.remove.rows)


def _lost(cache: FeatureCache, releases: Releases, training: Samples, classes: tuple[str, ...]) -> Samples:
    """Released samples whose features must be computed again, since the head trains on the cache alone."""
    covered = training.where(releases.covers(training, classes))
    return covered.where(cache.fillable(covered.keys))


def _opened(shop: Workshop, books: tuple[Book, ...], generation: str) -> Book:
    """Return the generation's book. It takes over the newest one's history, which is that of every upload so far."""
    own = next((book for book in books if book.generation == generation), None)
    if own and own is books[0]:
        return own
    history = _releases(shop, books[0]) if books else Releases()
    releases = history.followed_by(_releases(shop, own) if own else Releases())
    return Book(generation=generation, releases=shop.write(releases.pack()).digest, statistics=own and own.statistics)


def _mended(shop: Workshop, book: Book) -> Book:
    """Damaged statistics are summed again, as far from the earlier uploads as any others."""
    if _is_intact(shop, book.statistics.digest if book.statistics else None):
        return book
    emptied = _releases(shop, book).followed_by(Releases())
    return book.changed(releases=shop.write(emptied.pack()).digest, statistics=None)


def _releases(shop: Workshop, book: Book) -> Releases:
    return Releases.unpack(shop.read(book.releases))


def _is_intact(shop: Workshop, digest: str | None) -> bool:
    try:
        if digest:
            shop.read(digest)
    except (FileNotFoundError, PeerError) as error:
        log.warning("A record of this node's samples is damaged, and is made again: %s", error)
        return False
    return True
