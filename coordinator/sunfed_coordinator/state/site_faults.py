"""Finds the sites whose validation data contradicts the others', even after the model has trained on them.

A site that only looks different is learnt in time. One with wrong labels, or a dead sensor, is not, since the other
holders of its classes outvote it.
"""

from collections import defaultdict

from sunfed_coordinator.state.fleet import SiteCounts
from sunfed_coordinator.state.roster import Roster
from sunfed_coordinator.state.scores import wilson

LEAST_SAMPLES = 8
LEAST_ELSEWHERE = 0.5  # the accuracy that shows these classes to be learnable
SHARE_OF_ELSEWHERE = 0.4  # a faulty site is surely below this share of it
Z = 1.3  # one-sided, 90%


def contradicting(roster: Roster, model: str, least_steps: int) -> dict[str, str]:
    """Return a verdict for each site that can be judged: why it is faulty, or nothing."""
    rows = {node: row.by_class for node, row in roster.counts.items() if row.model == model and not row.noise}
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    trusted = {node for node in rows if not roster.is_left_out(node)}
    for node in trusted:
        for name, (samples, hits, _, _) in rows[node].items():
            totals[name] = [totals[name][0] + samples, totals[name][1] + hits]
    verdicts = {}
    for node, counts in rows.items():
        shared = right = expected = 0.0
        for name, (samples, hits, _, _) in counts.items():
            others, others_hits = totals[name]
            if node in trusted:
                others, others_hits = others - samples, others_hits - hits
            if others >= 1:
                shared, right, expected = shared + samples, right + hits, expected + samples * others_hits / others
        if shared < LEAST_SAMPLES or expected < LEAST_ELSEWHERE * shared:
            continue
        member, highest = roster.members[node], wilson(right / shared, shared, Z)[1]
        if highest < SHARE_OF_ELSEWHERE * expected / shared and (member.steps >= least_steps or member.refusal):
            verdicts[node] = (
                f"the model gets {right / shared:.0%} of its samples right, against {expected / shared:.0%} of the "
                "same classes elsewhere. Check its labels and its sensor"
            )
        elif right >= 2 * SHARE_OF_ELSEWHERE * expected:
            verdicts[node] = ""
    return verdicts


def has_fallen(before: SiteCounts, after: SiteCounts) -> bool:
    """Whether a site's accuracy is surely lower than it was."""
    (samples, hits), (old_samples, old_hits) = (
        [sum(counts[at] for counts in row.by_class.values()) for at in (0, 1)] for row in (after, before)
    )
    return bool(samples and old_samples) and wilson(hits / samples, samples, Z)[1] < old_hits / old_samples - 0.02
