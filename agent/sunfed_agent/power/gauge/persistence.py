"""The gauge's files. They are small, written rarely and atomically, and losing them only makes the charge unknown.

What the estimate has learned has a file of its own, so that release 0.1.0 can still read the charge after a rollback.
"""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from sunfed.clock import Mark
from sunfed.records import Amount, Record
from sunfed.storage.blobs import write_atomically
from sunfed.units import DAY_S
from sunfed_agent.power.gauge.kalman import Learned
from sunfed_agent.power.gauge.soc import Charge

logger = logging.getLogger(__name__)

FILE, LEARNED_FILE = "gauge.json", "gauge-learned.json"
SAVE_EVERY_S = 1800.0
SAVE_STEP = 0.02  # a change of charge that is saved at once, and so the most that a power cut can lose
RETRY_S = 60.0


@dataclass
class ChargeWithDrift(Charge):
    """As release 0.1.0 wrote it: the drift is a sum over the time in which it arose."""

    cycle: float | None = None
    cycle_s: Amount = 0.0
    drift: float = 0.0
    drift_s: Amount = 0.0


class Kept(Record):
    """The rig as of its last usable sample."""

    charge: Charge | ChargeWithDrift
    seen_s: float
    amps: float
    beside_w: Amount  # the load apart from the board
    yield_wh: float | None
    learned: Learned = Field(Learned(), exclude=True)


class Saved(Record):
    version: Literal[1] = 1
    battery: str  # a count is void for another battery
    kept: Kept
    mark: Mark
    closed: bool  # the agent stopped in good order


class Calibration(Record):
    version: Literal[1] = 1
    battery: str
    learned: Learned


class GaugeFile:
    def __init__(self, folder: Path, battery: str) -> None:
        self._path, self._learned_path, self._battery = folder / FILE, folder / LEARNED_FILE, battery
        self._written: Kept | None = None
        self._failed_s: float | None = None

    def load(self) -> Saved | None:
        try:
            saved = Saved.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValidationError):
            logger.warning("%s is damaged or of another version. The charge is unknown until it is proved", self._path)
            return None
        if saved.battery != self._battery:
            logger.warning("The battery was %s and is now %s, so its gauge starts again", saved.battery, self._battery)
            return None
        charge, learned = saved.kept.charge, Learned()
        if isinstance(charge, ChargeWithDrift):
            learned = Learned(charge.drift * DAY_S / (charge.drift_s + DAY_S / 2))
            charge = Charge(charge.low, charge.best, charge.high, charge.known, charge.borrowed, charge.may_borrow)
        else:
            with contextlib.suppress(OSError, ValidationError):  # then it is learned again
                lessons = Calibration.model_validate_json(self._learned_path.read_bytes())
                learned = lessons.learned if lessons.battery == self._battery else learned
        return saved.changed(kept=saved.kept.changed(charge=charge, learned=learned))

    def keep(self, kept: Kept, mark: Mark, closed: bool = False) -> None:
        """Write, if enough has changed."""
        if not closed and not self._is_due(kept):
            return
        saved = Saved(battery=self._battery, kept=kept, mark=mark, closed=closed)
        lessons = Calibration(battery=self._battery, learned=kept.learned)
        try:
            write_atomically(self._path, saved.model_dump_json().encode())
            write_atomically(self._learned_path, lessons.model_dump_json().encode())
        except OSError as error:
            if self._failed_s is None:
                logger.error(
                    "%s cannot be written: %s. The gauge counts on, and tries again", self._path, error.strerror
                )
            self._failed_s = kept.seen_s
            for draft in self._path.parent.glob(".gauge*.json.*"):
                with contextlib.suppress(OSError):
                    draft.unlink()
        else:
            self._written, self._failed_s = kept, None

    def _is_due(self, kept: Kept) -> bool:
        if self._failed_s is not None:
            return kept.seen_s - self._failed_s >= RETRY_S
        if not (last := self._written):
            return True
        moved = max(last.charge.low - kept.charge.low, abs(last.charge.best - kept.charge.best))
        return moved >= SAVE_STEP or last.charge.known != kept.charge.known or kept.seen_s - last.seen_s >= SAVE_EVERY_S
