"""A selector of your own: invite the tenth of the fleet that a round drains least, favouring those seldom asked.

From this folder:  sunfed compare smart-city --methods eca-fl,my_selector:take_turns
In the field, put  method = "my_selector:take_turns"  in coordinator.toml.
"""

from collections.abc import Sequence

from sunfed import plugins
from sunfed_coordinator.selection import Candidate, Occasion


@plugins.selector(like="eca-fl")  # the budget and the recipe stay those of this method
def take_turns(candidates: Sequence[Candidate], occasion: Occasion) -> list[str]:
    """`candidates` are the nodes that can afford a round. Draw any random numbers from `occasion.rng`."""
    ranked = sorted(candidates, key=lambda node: (1 + node.times) * (node.cost_j or 0) / node.residual_j)
    return [node.name for node in ranked[: max(5, occasion.fleet_size // 10)]]
