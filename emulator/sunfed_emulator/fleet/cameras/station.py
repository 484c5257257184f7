"""An emulated camera, and the field's own station behind it. On a board, the watcher and its child do this."""

from bisect import bisect_right
from contextlib import closing
from itertools import pairwise
from pathlib import Path

from sunfed.config.cost_table import Profile
from sunfed.frames.pictures import File
from sunfed.frames.station import Station
from sunfed.learning.features.served import ServedModels
from sunfed.protocol.history import Inferred
from sunfed.protocol.jobs import Deployed
from sunfed.storage.frame_log import FrameLog
from sunfed_agent.control.costs import WorkerState, forward_cost
from sunfed_agent.serving.outbox import FrameOutbox
from sunfed_agent.serving.settings import ServingSettings
from sunfed_emulator.fleet.cameras.deal import Shot

SETTINGS = ServingSettings()


class EmulatedCamera:
    def __init__(self, shots: list[Shot], path: Path, models: ServedModels, profile: Profile, pixels: int) -> None:
        self._shots, self._models, self._profile, self._pixels = shots, models, profile, pixels
        self.outbox, self._served = FrameOutbox(path), 0  # a run that resumes enters them again, which changes nothing
        self._generation = ""

    def serve(self, deployed: Deployed, now_s: float, pictures: int, sent: int) -> Inferred | None:
        """Do what a board would have done since the last call. Return its cost, or None if there was nothing."""
        due = self._shots[self._served : bisect_right(self._shots, now_s, key=lambda shot: shot.taken_s)]
        if not (due or self.outbox.is_behind(deployed.model) or (pictures and self.outbox.can_pick(sent))):
            return None
        served, self._served = self._models.load(deployed), self._served + len(due)
        with closing(FrameLog(self.outbox.path)) as log:
            station = Station(log, SETTINGS.burst_s, SETTINGS.features_mb * 1e6)
            station.judge_again(served)
            new = [shot for shot in due if not log.has(shot.key, shot.taken_s)]
            # One camera took them all, whichever class folders they lie in.
            files = (File(shot.path, Path(shot.path).read_bytes(), shot.taken_s, camera="") for shot in new)
            sum(1 for _ in station.add(served, files))
            if pictures:
                station.pick(served, pictures, sent)
        # The child starts anew for a frame that comes after it has gone.
        times_s = [shot.taken_s for shot in new]
        starts = 1 + sum(later - earlier > SETTINGS.warm_s for earlier, later in pairwise(times_s))
        startup = WorkerState().startup(self._profile, deployed.card, now_s, served.generation != self._generation)
        self._generation = served.generation
        engine_j = startup.engine.energy_j - startup.model.energy_j
        passes_j = len(new) * forward_cost(self._profile, deployed.card, self._pixels).energy_j
        return Inferred(samples=len(new), energy_j=starts * startup.process.energy_j + engine_j + passes_j)
