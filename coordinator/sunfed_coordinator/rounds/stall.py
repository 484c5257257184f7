"""Says when learning is stuck, why, and what would help."""

from collections import defaultdict
from collections.abc import Collection

from sunfed.formatting import some, span
from sunfed.protocol import codes
from sunfed.protocol.backoff import FREE_TRIES
from sunfed.units import DAY_S, HOUR_S
from sunfed_coordinator.courses.base import Course, Offers

REVIEW_S = HOUR_S
# Energy and sleep come and go with the weather. Any other cause lasts until someone mends it.
WEATHER_S, FAULT_S = 3 * DAY_S, HOUR_S
PACED_S = 8 * DAY_S  # by then a week's share of the allowance has come back

AWAY, LEFT_OUT, STATION, UNHELPFUL = "away", "left-out", "station", "unhelpful"
_CAUSES = {
    codes.NO_ENERGY: "too little energy to work. Check the panels, or use a smaller model",
    AWAY: "asleep or out of reach. Check power and links, and retire a board that is dead",
    codes.NO_BYTES: "no data allowance left. Raise budget.monthly_mb",
    codes.PACED: "its data allowance is kept for new data. Raise budget.monthly_mb",
    codes.FEW_SAMPLES: "too few samples to learn from without exposing them. Add labelled data",
    codes.PRIVATE: "its privacy budget does not cover the work. It covers only statistics, under a pretrained model",
    codes.NO_DATA: "task.data cannot be read. Mount its disk",
    codes.PAUSED: "work keeps failing. The node's row in `sunfed status` says why",
    LEFT_OUT: "its data seems faulty. Check its labels and its sensor",
    STATION: "classifying, with no labels of its own",
    UNHELPFUL: "able to work, but not on what is waited for",
}


def reason(course: Course, offers: Offers, working: Collection[str], waiting_for: str, idle_s: float) -> str:
    """Call it when there is work to do, and none has gone into the model for `idle_s`."""
    if any(course.roster.members[node].misses < FREE_TRIES for node in working):
        return ""
    causes = defaultdict(list)
    for node in sorted(course.roster.members.keys() - course.roster.retired):
        member = course.roster.members[node]
        is_station = member.serves and not member.samples and not course.roster.holdings[node].classes
        causes[STATION if is_station else _cause(course, node, offers)].append(node)
    may_pass = causes.keys() & {codes.NO_ENERGY, AWAY, UNHELPFUL}
    if idle_s < (PACED_S if codes.PACED in causes else WEATHER_S if may_pass else FAULT_S):
        return ""
    details = [f"{some(causes[code])}: {text}" for code, text in _CAUSES.items() if code in causes]
    details = details or ["No node has offered. Start the agents, and run `sunfed doctor` on one"]
    waiting_for = waiting_for[:1].upper() + waiting_for[1:]
    return ". ".join(filter(None, [f"nothing has been learnt for {span(idle_s)}", waiting_for, *details]))


def own_failure(failure: str, idle_s: float) -> str:
    if idle_s < FAULT_S:
        return ""
    return f"nothing has been learnt for {span(idle_s)}. The coordinator's own step keeps failing: {failure}"


def _cause(course: Course, node: str, offers: Offers) -> str:
    if not (offer := offers.get(node)):
        return AWAY
    if course.roster.is_left_out(node):
        return LEFT_OUT
    if course.roster.refusals.reason(node, course.now_s):
        return codes.PAUSED
    features = offer.features
    if offer.privacy:
        return codes.PRIVATE if offer.samples or offer.privacy.is_lost or not features else codes.FEW_SAMPLES
    if features and offer.samples and not (features.releasable or features.statistics):
        return codes.FEW_SAMPLES
    keeps_missing = course.roster.members[node].misses >= FREE_TRIES
    # An offer's code is about training, and the other work is cheaper.
    if course.progress.stage != "train" and course.able({node: offer}, "head") and not keeps_missing:
        return UNHELPFUL
    return offer.code if offer.code in _CAUSES else codes.PAUSED if keeps_missing else UNHELPFUL
