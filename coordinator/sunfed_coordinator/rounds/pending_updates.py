"""Which stored updates go into the model next, and the books that are kept when they have."""

from collections.abc import Sequence
from typing import Any

from sunfed.protocol.jobs import Work
from sunfed.units import DAY_S
from sunfed_coordinator.rounds.course import Course
from sunfed_coordinator.state.progress import Aggregate, Aggregated, ClientUpdate, GlobalState, Step
from sunfed_coordinator.state.roster import Roster

# Nodes that wake at different hours must all get to judge one candidate before a newer one replaces it.
CANDIDATE_S = 2 * DAY_S
ORDER: tuple[Work, ...] = ("statistics", "check", "head", "train")


def drop_outdated(course: Course) -> list[str]:
    """Forget the updates whose model has been replaced, and return a note of each."""
    pending = course.roster.pending
    outdated = {key: it for key, it in pending.items() if it.subject != course.progress.subject(it.work)}
    for key in outdated:
        pending.drop(key)
    return [f"{it.node}: its update of round {it.update.round} was for a replaced model" for it in outdated.values()]


def next_job(
    course: Course, round_: int, back_to: int | None, candidate_age_s: float
) -> tuple[Aggregate | None, tuple[str, ...]]:
    """Return the job, and the keys of the pending updates in it."""
    roster, progress = course.roster, course.progress
    if back_to is not None:
        return _job(course, "roll back", back_to), ()
    if len(roster.holdings) > len(roster.members):
        holdings = ((node, roster.holdings[node]) for node in sorted(roster.holdings.keys() - roster.members.keys()))
        parts = [
            ClientUpdate(node=node, blob=None, replaces=it.statistics, ever_counted=it.ever_counted)
            for node, it in holdings
        ]
        return _job(course, "withdraw", round_, parts=tuple(parts)), ()
    for work in ORDER:
        if (waiting := roster.waiting(work)) and not course.lacking(work):
            if work == "statistics":  # each replaces the one before, so a node's go in one at a time
                waiting = {
                    key: waiting[key] for key in {it.node: key for key, it in reversed(waiting.items())}.values()
                }
            parts = [
                ClientUpdate(
                    node=it.node,
                    blob=it.update.blob.digest,
                    samples=course.trial.round.max_samples if work == "statistics" else it.update.samples,
                    age=progress.serial - it.serial,
                    replaces=roster.holdings[it.node].statistics if work == "statistics" else None,
                )
                for _, it in sorted(waiting.items())  # float sums depend on their order
            ]
            absent = tuple(sorted(course.unheard(work)))
            return _job(course, work, round_, parts=tuple(parts), absent=absent), tuple(waiting)
    if absent := course.holding_up_tuning():
        return _job(course, "give up", round_, absent=absent), ()
    if progress.due and (not progress.candidate or progress.forced or candidate_age_s >= CANDIDATE_S):
        return _job(course, "nominate", round_), ()
    return None, ()


def growth(course: Course, round_: int) -> Aggregate | None:
    """A whole model needs a row for each class before it is trained."""
    if course.card.split_head or course.roster.classes.keys() <= set(course.progress.trained.classes):
        return None
    return _job(course, "grow", round_)


def record_result(roster: Roster, job: Aggregate, keys: Sequence[str], result: Aggregated) -> None:
    for key in keys:
        roster.pending.drop(key)
    for part in job.parts:
        node = part.node
        if job.step == "withdraw" and node not in roster.members:
            roster.holdings.drop(node)
        elif job.step in ("statistics", "withdraw") and node not in result.refused:
            fields = {"counted": result.counted.get(node, ()), "ever_counted": part.blob is not None}
            roster.holdings.put(node, roster.holdings[node].changed(statistics=part.blob, **fields))
        elif node in roster.members and job.step == "statistics":
            roster.amend(node, refused_statistics=part.blob)
        elif node in roster.members and job.step == "train" and not roster.members[node].has_trained:
            roster.amend(node, has_trained=node not in result.refused)
    before, after = job.progress, result.progress
    if isinstance(before, GlobalState) and before.subject("statistics") != after.subject("statistics"):
        for node, holding in list(roster.holdings.items()):
            roster.holdings.put(node, holding.changed(statistics=None, counted=()))


def count_answers(roster: Roster, job: Aggregate, result: Aggregated, now_s: float) -> None:
    """A refused update counts against its node. Any other ends the wait for the node's classes."""
    if not (result.refused or roster.refusals or roster.waits.since_s) or job.step not in ORDER:
        return
    for node in sorted(roster.members.keys() & {part.node for part in job.parts}):
        roster.refusals.count(node, job.step, result.refused.get(node), now_s)
        if node not in result.refused:
            roster.waits.end(roster.holdings[node].classes)


def _job(course: Course, step: Step, round_: int, **fields: Any) -> Aggregate:
    fleet = {"classes": tuple(sorted(course.roster.classes)), "samples": course.roster.samples()}
    return Aggregate(
        step=step, progress=course.progress, card=course.card, trial=course.trial, round=round_, **fleet | fields
    )
