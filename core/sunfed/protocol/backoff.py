"""Growing pauses in work that keeps coming to nothing, since every try spends a battery."""

from sunfed import formatting
from sunfed.protocol.model_card import Work
from sunfed.records import Record
from sunfed.units import DAY_S, HOUR_S

FREE_TRIES = 3  # enough to get past a crash with smaller batches
FIRST_PAUSE_S, LONGEST_PAUSE_S = HOUR_S, 4 * DAY_S


class Failures(Record):
    failures: int  # in a row
    until_s: float
    cause: str


class Backoff(Record):
    """One node's. Each kind of work counts apart, so a node that cannot train still validates."""

    by_work: dict[Work, Failures] = {}

    def after_failure(self, work: Work, cause: str, now_s: float) -> "Backoff":
        failures = self.by_work[work].failures + 1 if work in self.by_work else 1
        pause_s = 0.0
        if failures >= FREE_TRIES:
            pause_s = min(FIRST_PAUSE_S * 2 ** min(failures - FREE_TRIES, 30), LONGEST_PAUSE_S)
        entry = Failures(failures=failures, until_s=now_s + pause_s, cause=cause[:800])
        return Backoff(by_work=self.by_work | {work: entry})

    def after_success(self, work: Work) -> "Backoff":
        return Backoff(by_work={other: entry for other, entry in self.by_work.items() if other != work})

    def lifted(self) -> "Backoff":
        """Allow one try now. If it fails too, the pauses go on growing."""
        return Backoff(by_work={work: entry.changed(until_s=0.0) for work, entry in self.by_work.items()})

    def reason(self, now_s: float, work: Work | None = None) -> str:
        """Say why this work, or any, must wait, if it must."""
        for kind, entry in self.by_work.items():
            if work in (kind, None) and now_s < entry.until_s:
                next_try = formatting.span(entry.until_s - now_s)
                count = f"{kind}, {entry.failures} in a row; next try in {next_try}"
                return f"paused after repeated failures ({count}): {entry.cause}"
        return ""
