"""From the standing offers to a round's invitations."""

import random
from typing import NamedTuple

from sunfed.protocol.jobs import Work
from sunfed.protocol.messages import Invitation, Offer
from sunfed.records import seed_for
from sunfed_coordinator import selection
from sunfed_coordinator.rounds.course import Course, RoundRequest, able_to, route_bytes

# Work that takes seconds does not wait hours for a node that lost power. Its late update still counts.
QUICK_S = 600.0
SLOW_LINK_FACTOR = 10


class Invited(NamedTuple):
    invitations: dict[str, Invitation]
    cohort: tuple[str, ...]


def invite(
    course: Course, work: Work, call: RoundRequest, number: int, cohort: tuple[str, ...], own: selection.Selector | None
) -> Invited:
    trial, members, able = course.trial, course.roster.members, able_to(call.offers, work)
    chosen: dict[str, int | None]
    if work == "statistics":
        chosen = dict.fromkeys(able)
    elif work == "check":
        chosen = dict.fromkeys(course.validators(able, selection.SMALL_FLEET))
        chosen |= dict.fromkeys(course.completing(chosen, able, call.lacking))
    else:
        rng = random.Random(seed_for(trial.seed, "selection", number))
        if trial.selection.rule == "fixed" and not cohort:
            cohort = selection.draw_cohort(trial.selection, members, rng)
        # ECA-FL's T_max is taken over all that offer, able or not.
        candidates = [_candidate(course, work, *item) for item in (call.offers if work == "train" else able).items()]
        occasion = selection.Occasion(len(members), max(trial.recipe.epochs), set(cohort), rng)
        chosen = selection.select(trial.selection, candidates, occasion, own)
        if call.lacking and trial.selection.rule == "rotation":
            rest = [c for c in candidates if selection.is_safe(c, trial.selection.floor_share) and c.name not in chosen]
            rest.sort(key=lambda candidate: -selection.worth(candidate, trial.selection.rotation))
            chosen |= dict.fromkeys(course.completing(chosen, (candidate.name for candidate in rest), call.lacking))
    routes = {node: course.routes(work, call.offers[node].held) for node in sorted(chosen)}
    remaining_s = trial.round.deadline_s
    if work in ("head", "check") and routes:
        slowest_s = max(8 * route_bytes(routes[node].values()) / call.offers[node].link_bps for node in routes)
        remaining_s = min(remaining_s, QUICK_S + SLOW_LINK_FACTOR * slowest_s)
    candidate = course.progress.candidate
    invitations = {
        node: Invitation(
            turn=call.offers[node].turn,
            round=number,
            work=work,
            remaining_s=remaining_s,
            routes=routes[node],
            max_epochs=chosen[node],
            overhead_j=course.overhead_j(work, call.offers[node]),
            ranges=work == "check" and candidate is not None and not candidate.ranges,
        )
        for node in routes
    }
    return Invited(invitations, cohort)


def delivery(course: Course, offer: Offer) -> Invitation | None:
    """The adopted model, for a node that serves another."""
    adopted = course.progress.adopted
    if not (adopted and adopted.round and offer.serving) or offer.serving == adopted.weights.model:
        return None
    routes = course.routes(None, offer.held)
    remaining_s = QUICK_S + SLOW_LINK_FACTOR * 8 * route_bytes(routes.values()) / offer.link_bps
    remaining_s = min(remaining_s, course.trial.round.deadline_s)
    return Invitation(turn=offer.turn, round=0, work=None, remaining_s=remaining_s, routes=routes)


def _candidate(course: Course, work: Work, node: str, offer: Offer) -> selection.Candidate:
    member = course.roster.members[node]
    # A step of the head costs little but its radio, which goes as the inverse of the link's rate.
    cost_j = offer.cost_j if work == "train" else min(offer.margin_j, 1 / offer.link_bps)
    return selection.Candidate(
        node, offer.margin_j, member.initial_j, cost_j, offer.latency_s, offer.samples, member.times
    )
