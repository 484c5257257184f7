"""A worker without torch. It reads every blob that the real one would, and its results can be aggregated."""

import numpy as np

from sunfed.config import thresholds
from sunfed.protocol.jobs import (
    Applied,
    Apply,
    Create,
    Created,
    DataSummary,
    Evaluate,
    Evaluated,
    Failed,
    GenerationUploads,
    Labels,
    LabelsRead,
    ReadLabels,
    ScanData,
    WorkJob,
    WorkResult,
)
from sunfed.protocol.model_card import ModelCard, Size
from sunfed.records import seed_for
from sunfed.tensors import codec, deltas, head
from sunfed.tensors.codec import CLASSES, pack_names, unpack_names
from sunfed.tensors.moments import Moments
from sunfed.tensors.sketch import Sketch

WIDTH = 4
BODY = "backbone.weight"
HELD_OUT = 20  # of each class, at most
SENSOR_FAULTS = ("dead", "unscaled", "shifted")


def centre(name):
    return np.random.default_rng(seed_for(name)).normal(0, 5, WIDTH)


class StandIn:
    def __init__(self, name, blobs, generations, classes=(), inputs=24):
        self.name, self.blobs, self.generations, self.inputs = name, blobs, generations, inputs
        self.data = dict.fromkeys(classes, 100)  # training samples of each class
        self.spoil = lambda update: update
        self.has_test_data = False
        self.look = np.zeros(WIDTH)  # what its site adds to every feature vector
        self.fault = ""  # one of SENSOR_FAULTS

    @property
    def releasable(self):
        """The samples of each class that its statistics may cover."""
        large = {name: count for name, count in self.data.items() if count >= thresholds.MIN_CLASS_SAMPLES}
        return large if sum(large.values()) >= thresholds.MIN_UPLOAD_SAMPLES else {}

    @property
    def held_out(self):
        return {name: min(HELD_OUT, count // 5) for name, count in self.data.items() if count >= 5}

    def run(self, job, share=1.0):
        for digest in job.stock.blobs() if hasattr(job, "stock") else ():
            self.blobs.read(digest)
        match job:
            case Create():
                return self.create()
            case ScanData():
                ledger = self.write({"data": pack_names([repr(self.data)])}).digest if job.held_out else None
                return self.stock(job.stock.changed(ledger=ledger))
            case Apply():
                model = self.read(job.base)
                for patch in job.patches:
                    model = deltas.apply_patch(model, self.read(patch))
                assert codec.fingerprint(model) == job.model
                return Applied(weights=self.write(model))
            case WorkJob(work="train"):
                model = self.read(job.models["trained"].blob)
                if "head" in job.models:
                    self.read(job.models["head"].blob)
                trained = {name: values for name, values in model.items() if name != CLASSES}
                samples = max(1, round(share * job.max_samples))
                return self.step(job, trained, job.config.int8, samples, {})
            case WorkJob(work="head"):
                weights = self.read(job.models["head"].blob)
                zeros = {name: np.zeros_like(weights[name]) for name in head.TRAINED}
                return self.step(
                    job, zeros, True in job.recipe.int8, job.stock.samples, {head.GRADIENT_WEIGHT: np.asarray(1.0)}
                )
            case WorkJob(work="statistics"):
                return self.gather(job, share)
            case WorkJob(work="check"):
                return self.check(job)
            case ReadLabels():
                return self.read_labels(job)
            case Evaluate():
                for part in job.parts:
                    self.read(part.blob)
                return Evaluated(accuracy=0.5, by_class={})

    def create(self):
        body = np.random.default_rng(0).normal(size=(WIDTH, self.inputs)).astype(np.float32)
        blank = {head.WEIGHT: np.zeros((0, WIDTH), np.float32), head.BIAS: np.zeros(0, np.float32)}
        sizes = (Size(prune=0, macs=10**9, values=body.size),)
        card = ModelCard(task="digits", architecture="mlp", features=WIDTH, sizes=sizes, taps=self.generations)
        weights = self.write({BODY: body, CLASSES: pack_names([])} | blank)
        return Created(card=card, weights=weights, has_test_data=self.has_test_data)

    def read_labels(self, job):
        if self.fault:
            return Failed(reason=self.fault, cause="input")
        labels = Labels(generation=job.backbone.model)
        if names := tuple(self.data):
            rows = np.repeat(np.arange(len(names)), list(self.data.values()))
            features = np.random.default_rng(0).normal(size=(len(rows), WIDTH)) + np.array([*map(centre, names)])[rows]
            sketch = Sketch.of(Moments.of(features.astype(np.float32), rows, names)).renamed(job.classes)
            by_class = dict(zip(sketch.classes, sketch.counts.tolist(), strict=True))
            labels = labels.changed(
                by_class=by_class, content=repr(by_class), statistics=self.write(sketch.pack()).digest
            )
        return LabelsRead(labels=labels)

    def stock(self, old):
        samples, held_out = sum(self.data.values()), sum(self.held_out.values())
        stock = DataSummary(
            samples=samples, held_out=held_out, classes=tuple(self.data), ledger=old.ledger, books=old.books
        )
        if not self.generations:
            return stock
        statistics, samples = old.books and old.books[0].statistics, sum(self.releasable.values())
        backlog = samples - (int(self.read(statistics.digest)["counts"].sum()) if statistics else 0)
        return stock.changed(releasable=samples, backlog=abs(backlog), unseen=abs(backlog))

    def step(self, job, before, int8, samples, extra):
        rng, before = np.random.default_rng(job.seed), dict(sorted(before.items()))
        after = {name: values + rng.normal(0, 0.01, values.shape).astype(np.float32) for name, values in before.items()}
        update, owed = deltas.make_update(
            before, after, {}, job.card.precision(int8), self.read(job.residual) if job.residual else {}
        )
        residual = self.write(owed) if owed else None
        return WorkResult(update=self.write(self.spoil(update | extra)), samples=samples, residual=residual)

    def gather(self, job, share):
        self.read(job.models["backbone"].blob)
        generation, names = job.models["backbone"].model, tuple(self.releasable)
        book = next((book for book in job.stock.books if book.generation == generation), None)
        others = tuple(other for other in job.stock.books if other is not book)[:1]
        statistics, samples = book and book.statistics, 0
        if share == 1 and names:
            labels = np.repeat(np.arange(len(names)), list(self.releasable.values()))
            features = np.random.default_rng(seed_for(self.name, generation)).normal(size=(len(labels), WIDTH))
            centres = np.roll([centre(name) for name in names], self.fault == "shifted", axis=0)
            features = (features + centres[labels] + self.look) * {"dead": 0, "unscaled": 255}.get(self.fault, 1)
            sketch = Sketch.of(Moments.of(features.astype(np.float32), labels, names))
            statistics, samples = self.write(self.spoil(sketch.pack())), len(labels)
        releases = self.write({"of": pack_names([generation, str(samples)])}).digest
        book = GenerationUploads(generation=generation, releases=releases, statistics=statistics)
        stock = self.stock(job.stock.changed(books=(book, *others)))
        return WorkResult(update=statistics if samples or not stock.backlog else None, samples=samples, stock=stock)

    def check(self, job):
        """A model's accuracy is drawn from its fingerprint, so some candidates are adopted and some are not."""
        slots = ("backbone", "candidate"), ("adopted-backbone", "adopted")
        models = [[job.models[slot] for slot in pair if slot in job.models] for pair in slots]
        held_out = self.held_out
        counts = np.ones((len(held_out), 1 + len(models), 2), np.float32)
        for column, parts in enumerate(models, 1):
            known = unpack_names([self.read(part.blob) for part in parts][-1][CLASSES])
            share = 0.6 + seed_for(parts[-1].model) % 3 / 20  # so close that a model with more classes always wins
            counts[:, column] = np.reshape([name in known for name in held_out], (-1, 1)) * share * (not self.fault)
        counts *= np.reshape([*held_out.values()], (-1, 1, 1))
        report = {CLASSES: pack_names(list(held_out)), "counts": counts}
        if job.ranges:
            report["ranges"] = np.array([[0, seed_for(models[0][-1].model) % 100]], np.float32)
        return WorkResult(update=self.write(self.spoil(report)), samples=sum(held_out.values()))

    def read(self, digest):
        return codec.decode(self.blobs.read(digest))

    def write(self, arrays):
        return self.blobs.put(codec.encode(arrays))
