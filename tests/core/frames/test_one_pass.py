"""A frame meets the backbone once, whatever is done with it afterwards."""

import os
import shutil
from contextlib import closing

from sunfed.config.task import TaskSettings, WorkerConfig
from sunfed.entrypoints.serving import Server
from sunfed.ipc.serving_messages import FrameLogInit, Request, ServingInit
from sunfed.learning.jobs.runner import JobRunner
from sunfed.protocol.jobs import DataSummary, Deployed, ScanData, WorkJob
from sunfed.runtime.sessions import Session
from sunfed.storage.blobs import Blobs
from sunfed.storage.frame_log import FILE_NAME, FrameLog
from sunfed.tensors import codec
from sunfed_coordinator.aggregation.publishing import publish, publish_pretrained
from support.served_models import CPU
from support.tiny_models import write_images


def test_one_pass_serves_prediction_review_a_new_head_and_learning(pictures, shared_engine, tmp_path, monkeypatch):
    it, blobs = pictures(), Blobs(tmp_path / "blobs")
    backbone = publish_pretrained(blobs, it.job[2](), int8=True).held()
    weights = {name: values for name, values in it.model.items() if not name.startswith("backbone.")}
    task = TaskSettings(name="folder", data=str(tmp_path / "data"))
    worker_config = WorkerConfig(task=task, compute=CPU.changed(precision="float32"), folder=str(tmp_path / "work"))
    frames = FrameLogInit(path=str(tmp_path / FILE_NAME), burst_s=0, room_bytes=1e6)
    monkeypatch.setattr(Server, "_engine", lambda _: shared_engine)
    server = Server(ServingInit(worker_config=worker_config, blobs=str(tmp_path / "blobs"), frames=frames))

    def serve(weights, **request):
        held = publish(blobs, weights).held()
        deployed = Deployed(card=it.card, model=held.model, parts=(backbone.blob, held.blob))
        return list(server.answer(Request(deployed=deployed, **request)))[1:-1]

    serve(weights)  # building the engine runs made-up pictures
    passes, run = [], Session.outputs
    monkeypatch.setattr(Session, "outputs", lambda session, inputs: passes.append(len(inputs)) or run(session, inputs))
    incoming = write_images(tmp_path / "incoming", train=40, test=0, classes=("red", "blue"), seed=1) / "train"
    paths = sorted(incoming.glob("*/*"))
    for at, path in enumerate(paths):
        os.utime(path, (0, 1.7e9 + 3600 * at))
    found = serve(weights, paths=tuple(map(os.fsencode, paths)))
    assert [(each.source, each.label) for each in found] == [(str(path), path.parent.name) for path in paths]
    assert sum(passes) == 80

    renamed = weights | {codec.CLASSES: codec.pack_names([name.upper() for name in it.data.classes])}
    serve(renamed, pictures=3)
    with closing(FrameLog(tmp_path / FILE_NAME)) as log:
        assert log.last_number("pictures") == 3
        assert {label for label, events in log.recent_counts(1000).items() if events} == {"RED", "BLUE"}

    shutil.move(incoming, tmp_path / "data" / "train")
    write_images(tmp_path / "data", train=5, test=0, classes=("red",), seed=2)  # these were never served
    runner = JobRunner(worker_config, blobs)
    stock = runner.run(ScanData(stock=DataSummary(), held_out=(0, 0), features=it.card.features))
    job = WorkJob(work="statistics", card=it.card, models={"backbone": backbone}, stock=stock, max_samples=1000)
    assert runner.run(job).samples == 85
    assert sum(passes) == 85
