"""From the standing offers to a round's invitations."""

import random
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sunfed.protocol.messages import Invitation, Offer, Routes
from sunfed.protocol.model_card import Slot, Work
from sunfed.records import seed_for
from sunfed_coordinator import selection
from sunfed_coordinator.courses.base import Course, RoundRequest
from sunfed_coordinator.rounds.work.base import Chosen, adopted_models
from sunfed_coordinator.rounds.work.table import WORK
from sunfed_coordinator.state.versions import Version

QUICK_S = 600.0  # the deadline of quick work, beside its downloads. A late update still counts
SLOW_LINK_FACTOR = 10


class Invited(NamedTuple):
    invitations: dict[str, Invitation]
    cohort: tuple[str, ...]


def invite(
    course: Course,
    work: Work,
    request: RoundRequest,
    number: int,
    cohort: tuple[str, ...],
    own: selection.Selector | None,
) -> Invited:
    trial, kind, offers = course.trial, WORK[work], request.offers
    rng = random.Random(seed_for(trial.seed, "selection", number))
    if kind.IS_STEP and trial.selection.rule == "fixed" and not cohort:
        cohort = selection.draw_cohort(trial.selection, course.roster.members, rng)
    occasion = selection.Occasion(len(course.roster.members), max(trial.recipe.epochs), set(cohort), rng)
    chosen = kind.choose(course, request, lambda: _select(course, work, request, occasion, own))
    models = kind.models(course)
    routes = {node: _routes(models, offers[node].held) for node in sorted(chosen)}
    remaining_s = trial.round.deadline_s
    if kind.IS_QUICK and routes:
        remaining_s = min(remaining_s, max(_quick_s(routes[node], offers[node]) for node in routes))
    invitations = {
        node: Invitation(
            turn=offers[node].turn,
            round=number,
            work=work,
            remaining_s=remaining_s,
            routes=routes[node],
            max_epochs=chosen[node],
            **kind.instructions(course, offers[node]),
        )
        for node in routes
    }
    return Invited(invitations, cohort)


def delivery(course: Course, offer: Offer) -> Invitation | None:
    """The adopted model, for a node that serves another."""
    adopted = course.progress.adopted
    if not (adopted and adopted.round and offer.serving) or offer.serving == adopted.weights.model:
        return None
    routes = _routes(adopted_models(course.progress), offer.held)
    remaining_s = min(_quick_s(routes, offer), course.trial.round.deadline_s)
    return Invitation(turn=offer.turn, round=0, work=None, remaining_s=remaining_s, routes=routes)


def _select(
    course: Course, work: Work, request: RoundRequest, occasion: selection.Occasion, own: selection.Selector | None
) -> Chosen:
    settings, able = course.trial.selection, course.able(request.offers, work)
    # ECA-FL's T_max is taken over all that offer, able or not.
    candidates = [_candidate(course, work, node, offer, node in able) for node, offer in request.offers.items()]
    chosen = selection.select(settings, candidates, occasion, own)
    if request.lacking and settings.rule == "rotation":
        rest = [it for it in candidates if selection.is_safe(it, settings.floor_share) and it.name not in chosen]
        rest.sort(key=lambda candidate: -selection.worth(candidate, settings.rotation))
        chosen |= dict.fromkeys(course.completing(chosen, (it.name for it in rest), request.lacking))
    return chosen


def _candidate(course: Course, work: Work, node: str, offer: Offer, able: bool) -> selection.Candidate:
    member = course.roster.members[node]
    # Work other than training costs little but its radio, which goes as the inverse of the link's rate.
    cost_j = offer.cost_j if work == "train" else min(offer.margin_j, 1 / offer.link_bps)
    return selection.Candidate(
        node, offer.margin_j, member.initial_j, cost_j if able else None, offer.latency_s, offer.samples, member.times
    )


def _routes(models: Mapping[Slot, Version | None], held: Collection[str]) -> Routes:
    return {slot: version.route(held) for slot, version in models.items() if version}


def _quick_s(routes: Routes, offer: Offer) -> float:
    size_bytes = sum(blob.size_bytes for blob in {blob for route in routes.values() for blob in route.blobs})
    return QUICK_S + SLOW_LINK_FACTOR * 8 * size_bytes / offer.link_bps
