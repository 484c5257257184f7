"""The gauge's file. It is small, written rarely and atomically, and losing it only makes the charge unknown."""

import contextlib
import json
import logging
from pathlib import Path
from typing import Any, Literal

from sunfed.clock import Mark
from sunfed.records import Amount, Record
from sunfed.storage.blobs import write_atomically
from sunfed.units import DAY_S
from sunfed_agent.power.gauge.kalman import Learned
from sunfed_agent.power.gauge.soc import Charge

logger = logging.getLogger(__name__)

FILE = "gauge.json"
OLD_LEARNED_FILE = "gauge-learned.json"  # where release 0.2.0 kept `Kept.learned`
SAVE_EVERY_S = 1800.0
SAVE_STEP = 0.02  # a change of charge that is saved at once, and so the most that a power cut can lose
RETRY_S = 60.0
_DAMAGE = (OSError, ValueError, LookupError, TypeError, ArithmeticError)


class Kept(Record):
    """The battery as of its last usable sample."""

    charge: Charge
    seen_s: float
    amps: float
    beside_w: Amount  # the load apart from the board
    yield_wh: float | None
    learned: Learned = Learned()


class Saved(Record):
    version: Literal[1] = 1
    battery: str  # a count is void for another battery
    kept: Kept
    mark: Mark
    closed: bool  # the agent stopped in good order


class GaugeFile:
    def __init__(self, folder: Path, battery: str) -> None:
        self._path, self._battery = folder / FILE, battery
        self._written: Kept | None = None
        self._failed_s: float | None = None

    def load(self) -> Saved | None:
        try:
            saved = Saved.model_validate(_migrated(json.loads(self._path.read_bytes()), self._path.parent))
        except FileNotFoundError:
            return None
        except _DAMAGE:
            logger.warning("%s is damaged or of another version. The charge is unknown until it is proved", self._path)
            return None
        if saved.battery != self._battery:
            logger.warning("The battery was %s and is now %s, so its gauge starts again", saved.battery, self._battery)
            return None
        return saved

    def keep(self, kept: Kept, mark: Mark, closed: bool = False) -> None:
        """Write, if enough has changed."""
        if not closed and not self._is_due(kept):
            return
        saved = Saved(battery=self._battery, kept=kept, mark=mark, closed=closed)
        try:
            write_atomically(self._path, saved.model_dump_json().encode())
            self._path.with_name(OLD_LEARNED_FILE).unlink(missing_ok=True)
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


def _migrated(saved: Any, folder: Path) -> Any:
    """Fill in what earlier releases had learned about the sensors, and kept elsewhere."""
    kept = saved["kept"]
    charge = kept["charge"]
    if "drift" in charge:  # release 0.1.0: a sum over the time in which it arose
        kept["learned"] = Learned(charge["drift"] * DAY_S / (charge["drift_s"] + DAY_S / 2))
        kept["charge"] = {key: charge[key] for key in charge if key not in ("cycle", "cycle_s", "drift", "drift_s")}
    elif "learned" not in kept:
        with contextlib.suppress(*_DAMAGE):  # then it is learned again
            old = json.loads((folder / OLD_LEARNED_FILE).read_bytes())
            if old["battery"] == saved["battery"]:
                kept["learned"] = Kept.model_validate(kept | {"learned": old["learned"]}).learned
    return saved
