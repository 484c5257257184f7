"""When validation counts as having stopped improving."""

import numpy as np
import pytest

from sunfed.blobs import Blobs
from sunfed.history import Score
from sunfed.learning import small
from sunfed.learning.data import Design
from sunfed.tensors import CLASSES, pack_names
from sunfed_coordinator.learning.publishing import publish, write
from sunfed_coordinator.learning.steps import advance
from sunfed_coordinator.progress import Advance, Model, Part, Progress
from sunfed_coordinator.trial import Trial


@pytest.mark.parametrize(("classes", "stage"), [("ab", "rest"), ("abc", "train")])
def test_a_score_on_fewer_classes_does_not_end_the_stage(tmp_path, classes, stage):
    blobs, trial = Blobs(tmp_path), Trial.model_validate({})
    card, weights = small.create("digits", Design("mlp", '{"widths": [2, 2]}'), "abc", trial.recipe, 0)
    model = Model(weights=publish(blobs, weights), round=1)
    adopted = model.changed(score=Score(validation=0.9, test=None, by_class={"a": 0.9, "b": 0.9}))
    progress = Progress(
        stage="train", trained=model.weights, adopted=adopted, candidate=model, steps=9, best=0.9, stale=2
    )
    counts = np.array([[[100, 0], [80, 0], [70, 0]]] * len(classes))  # samples, and the two models' hits
    part = Part(node="n", blob=write(blobs, {CLASSES: pack_names(classes), "counts": counts}))
    job = Advance(step="check", progress=progress, card=card, trial=trial, round=2, parts=(part,), classes=tuple("abc"))
    assert advance(job, blobs).progress.stage == stage
