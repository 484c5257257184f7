"""The row of history that a round leaves behind."""

from collections.abc import Iterable, Mapping

from sunfed.config import thresholds
from sunfed.protocol.history import Round
from sunfed_coordinator.state.fleet import FleetState, OpenRound, Participation

MAX_NOTES = 50


def make_row(
    state: FleetState, round_: OpenRound, seats: Mapping[str, Participation], classes: Iterable[str]
) -> tuple[Round, str | None]:
    """Return the row, and the adopted model that it speaks of. Figures by class are given once for each model."""
    adopted, evaluated = state.progress and state.progress.adopted, state.evaluated
    model = adopted.weights.model if adopted and adopted.round else None
    fresh, score = model != state.reported_model, adopted.score if adopted else None
    refusals = [f"{node}: {seat.refusal}" for node, seat in seats.items() if seat.refusal]
    row = Round(
        number=state.round,
        work=round_.work,
        offers=round_.offers,
        invited=len(seats),
        updates=sum(seat.outcome == "stored" for seat in seats.values()),
        adopted=fresh,
        model=model if fresh else None,
        accuracy=evaluated.accuracy if evaluated else None,
        by_class=evaluated.by_class if evaluated and fresh else {},
        score=score.changed(by_class={}) if score and not fresh else score,
        note="; ".join([*state.notes, *refusals[:MAX_NOTES], *(thresholds.lookalikes(classes) if fresh else ())]),
    )
    return row, model
