"""What `sunfed profile` and its child process say to each other, and the fit that turns it into a table's rows."""

from collections.abc import Sequence

from sunfed.config.cost_table import CostRow, Workload
from sunfed.config.task import ComputeSettings
from sunfed.records import Amount, Count, Record


class BenchCase(Record):
    work: Workload
    batch: Count
    image_px: Count


class BenchPlan(Record):
    cases: tuple[BenchCase, ...]
    span_s: Amount  # for each
    compute: ComputeSettings
    folder: str


class Measurement(Record):
    """The child sends one with no samples when the warm-up is over, and another at the end."""

    point: BenchCase
    macs: Count
    samples: Count = 0
    time_s: Amount = 0
    extra_w: Amount | None = None  # which the parent adds, if it has a meter


def fit(measurements: Sequence[Measurement], assumed_w: float) -> CostRow:
    """Fit one work and batch at several model sizes, by least squares on the relative error, with no cost below 0."""
    # Dividing by a measurement's own time makes each equation: sample_s * u + gmac_s * v = 1.
    u = [it.samples / it.time_s for it in measurements]
    v = [rate * it.macs / 1e9 for rate, it in zip(u, measurements, strict=True)]
    uu, uv, vv = (sum(a * b for a, b in zip(*pair, strict=True)) for pair in ((u, u), (u, v), (v, v)))
    determinant = uu * vv - uv**2
    sample_s, gmac_s = (vv * sum(u) - uv * sum(v)) / determinant, (uu * sum(v) - uv * sum(u)) / determinant
    if sample_s < 0:
        sample_s, gmac_s = 0.0, sum(v) / vv
    elif gmac_s < 0:
        sample_s, gmac_s = sum(u) / uu, 0.0
    # A row has one figure for its watts. The largest model's is the one that a wrong plan would cost most with.
    measured_w, case = max(measurements, key=lambda it: it.macs).extra_w, measurements[0].point
    costs = {"sample_s": sample_s, "gmac_s": gmac_s, "extra_w": assumed_w if measured_w is None else measured_w}
    return CostRow.model_validate(
        {"work": case.work, "batch": case.batch} | {key: float(f"{value:.3g}") for key, value in costs.items()}
    )
