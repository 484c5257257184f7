"""When validation counts as having stopped improving."""

import numpy as np
import pytest

from sunfed.data.dataset import Architecture
from sunfed.learning.numpy_backend import mlp
from sunfed.protocol.history import Score
from sunfed.storage.blobs import Blobs
from sunfed.tensors.codec import CLASSES, pack_names
from sunfed_coordinator.aggregation.publishing import publish, write
from sunfed_coordinator.aggregation.steps import aggregate
from sunfed_coordinator.state.progress import Aggregate, ClientUpdate, GlobalState, ModelRecord
from sunfed_coordinator.state.trial import Trial


@pytest.mark.parametrize(("classes", "stage"), [("ab", "rest"), ("abc", "train")])
def test_a_score_on_fewer_classes_does_not_end_the_stage(tmp_path, classes, stage):
    blobs, trial = Blobs(tmp_path), Trial.model_validate({})
    card, weights = mlp.create("digits", Architecture("mlp", '{"widths": [2, 2]}'), "abc", trial.recipe, 0)
    model = ModelRecord(weights=publish(blobs, weights), round=1)
    adopted = model.changed(score=Score(validation=0.9, test=None, by_class={"a": 0.9, "b": 0.9}))
    progress = GlobalState(
        stage="train", trained=model.weights, adopted=adopted, candidate=model, steps=9, best=0.9, stale=2
    )
    counts = np.array([[[100, 0], [80, 0], [70, 0]]] * len(classes))  # samples, and the two models' hits
    part = ClientUpdate(node="n", blob=write(blobs, {CLASSES: pack_names(classes), "counts": counts}))
    job = Aggregate(
        step="check", progress=progress, card=card, trial=trial, round=2, parts=(part,), classes=tuple("abc")
    )
    assert aggregate(job, blobs).progress.stage == stage
