"""A battery that loses energy both ways, and accounts for every joule."""


class Battery:
    """At all times, harvested = served + spilled + lost + the rise in stored energy."""

    def __init__(self, capacity_j: float, stored_j: float, efficiency: float) -> None:
        self.capacity_j, self.stored_j, self.efficiency = capacity_j, stored_j, efficiency
        self.harvested_j = self.served_j = self.spilled_j = self.lost_j = 0.0
        self.drained_j = 0.0  # all that ever left the cells, which is what wears them

    def run(self, solar_w: float, load_w: float, span_s: float, frozen: bool = False) -> float:
        """Carry the load for `span_s`, or until empty. Return the time that it was carried.

        A frozen battery still gives energy, but takes none.
        """
        efficiency = self.efficiency
        if solar_w >= load_w:
            surplus_j = (solar_w - load_w) * span_s
            taken_j = 0.0 if frozen else min(surplus_j, (self.capacity_j - self.stored_j) / efficiency)
            self.stored_j = min(self.capacity_j, self.stored_j + taken_j * efficiency)
            self.spilled_j += surplus_j - taken_j
            self.lost_j += taken_j * (1 - efficiency)
        else:
            drain_w = (load_w - solar_w) / efficiency
            drained_j = drain_w * span_s
            if drained_j > self.stored_j:
                drained_j, span_s = self.stored_j, self.stored_j / drain_w
            self.stored_j -= drained_j
            self.drained_j += drained_j
            self.lost_j += drained_j * (1 - efficiency)
        self.harvested_j += solar_w * span_s
        self.served_j += load_w * span_s
        return span_s
