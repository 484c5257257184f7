"""Serves inside the agent's process, which holds no model: a child does, while there is work."""

import contextlib
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sunfed.config.task import IMAGE_SUFFIXES, TABLE_SUFFIXES, WorkerConfig
from sunfed.errors import InputError
from sunfed.ipc.serving_messages import Request, ServingInit
from sunfed.protocol.jobs import Deployed
from sunfed.runtime.predictions import Prediction
from sunfed.storage.store import FILE_NAME, Store
from sunfed_agent.serving.arrivals import Arrivals, Stamp
from sunfed_agent.serving.calls import Calls
from sunfed_agent.serving.child import Crashed, ServingChild, Unavailable
from sunfed_agent.serving.results import Results
from sunfed_agent.serving.settings import ServingSettings

logger = logging.getLogger(__name__)

SERVED_FILE = "served-v1.sqlite"
REQUEST_FILES = 64  # a new model, and a Python call, wait for at most this many
LOOKING_SHARE = 0.005  # of a core: a folder too large for that is looked at less often
MAX_RETRY_S = 3600.0


class Watcher:
    """`note` is told the samples and seconds of each piece of work, from another thread."""

    def __init__(
        self,
        name: str,
        state: Path,
        settings: ServingSettings,
        worker_config: WorkerConfig,
        note: Callable[[int, float], None],
    ) -> None:
        self._name, self._state, self._settings = name, state, settings
        init = ServingInit(worker_config=worker_config, blobs=str(self._state / "blobs"))
        self.child = ServingChild(init, self._settings.warm_s, note)
        path = Path(self._settings.results or self._state / "predictions.csv")
        self._results = Results(path, self._settings.results_mb * 1e6)
        self._arrivals: Arrivals | None = None
        self._calls: Calls | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="serving folder", daemon=True)
        self._looking_s = 0.0

    def start(self) -> None:
        if self._settings.socket:
            self._calls = Calls(Path(self._settings.socket), self._call)
        if self._settings.folder:
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self.child.close()
        if self._calls:
            self._calls.close()
        if self._thread.is_alive():
            self._thread.join()

    def poll(self) -> None:
        """Look at the folder once, and classify what has settled since the last look."""
        if not self._settings.folder or not (deployed := self._deployed()):
            return
        if self._arrivals is None:
            ours = {str(path) for path in (self._results.path, self._results.older, self._state)}
            self._arrivals = Arrivals(Path(self._settings.folder), self._state / SERVED_FILE, ours)
        start_s = time.thread_time()
        files = list(self._arrivals.look(IMAGE_SUFFIXES if deployed.card.image_px else TABLE_SUFFIXES).items())
        self._looking_s = time.thread_time() - start_s
        for at in range(0, len(files), REQUEST_FILES):
            self._classify(self._arrivals, files[at : at + REQUEST_FILES])

    def _watch(self) -> None:
        wait_s, complaint = 0.0, ""
        while not self._closing.wait(wait_s):
            try:
                self.poll()
                wait_s, complaint = max(self._settings.poll_s, self._looking_s / LOOKING_SHARE), ""
            except (Unavailable, InputError, OSError, sqlite3.Error) as error:
                # Each try at a model that will not load costs a start of the child.
                longer_s = min(2 * wait_s, MAX_RETRY_S) if isinstance(error, Unavailable) else 0
                wait_s = max(self._settings.poll_s, longer_s)
                if str(error) != complaint and not self._closing.is_set():
                    logger.warning("Files in serving.folder = '%s' must wait: %s", self._settings.folder, error)
                complaint = str(error)
        if self._arrivals:
            self._arrivals.close()

    def _classify(self, arrivals: Arrivals, files: list[tuple[str, Stamp]]) -> None:
        deployed = self._required()
        request = Request(deployed=deployed, paths=tuple(os.fsencode(path) for path, _ in files))
        self._results.discard()
        try:
            self.child.classify(request, lambda prediction: self._results.add(prediction, deployed.model))
        except Crashed as error:
            if len(files) > 1:  # find the one that is to blame, so that it cannot hold up the rest for ever
                for file in files:
                    self._classify(arrivals, [file])
                return
            self._results.add(Prediction(files[0][0], error=str(error)), deployed.model)
        self._results.flush()  # first: after a power cut a row may stand twice, but none is missing
        arrivals.finish(files)

    def _call(self, inputs: tuple[Any, ...], take: Callable[[Prediction], None]) -> None:
        self.child.classify(Request(deployed=self._required(), inputs=inputs), take)

    def _required(self) -> Deployed:
        if deployed := self._deployed():
            return deployed
        raise Unavailable("this node has no model yet. Try again after its first round")

    def _deployed(self) -> Deployed | None:
        if not (self._state / FILE_NAME).exists():
            return None
        with contextlib.closing(Store(self._state, read_only=True)) as store:
            saved = store.load(self._name).get("deployed")
        return Deployed.model_validate(saved) if saved else None
