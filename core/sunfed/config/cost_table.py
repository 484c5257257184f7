"""A board's cost table: what one sample costs, by kind of work and batch size, for a model of any size."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, model_validator

from sunfed.config.loader import read_toml, validate
from sunfed.errors import InputError
from sunfed.records import Amount, Record

Workload = Literal["train", "forward", "forward-int8"]


class CostRow(Record):
    """A sample takes `sample_s`, plus `gmac_s` for each billion multiply-adds of the model's forward pass."""

    work: Workload
    batch: Annotated[int, Field(ge=1)]
    sample_s: Amount
    gmac_s: Amount
    extra_w: Amount  # above the idle load


class Profile(Record):
    version: Literal[1]
    board: str
    source: Literal["measured", "assumed"]  # of the joules, so it is "assumed" unless the watts were measured too
    rows: tuple[CostRow, ...]

    @model_validator(mode="after")
    def _complete(self) -> "Profile":
        for work in ("train", "forward", "forward-int8"):
            if all(row.work != work for row in self.rows):
                raise ValueError(f'there is no row with work = "{work}". Add one')
        return self

    def row(self, work: Workload, batch: int) -> CostRow:
        """The row with the largest batch up to `batch`. Smaller batches cost more, so this errs on the safe side."""
        rows = sorted((row for row in self.rows if row.work == work), key=lambda row: row.batch)
        return next((row for row in reversed(rows) if row.batch <= batch), rows[0])

    def scaled(self, factor: float) -> "Profile":
        rows = (row.changed(sample_s=row.sample_s * factor, gmac_s=row.gmac_s * factor) for row in self.rows)
        return self.changed(rows=tuple(rows))


def _bundled() -> dict[str, Path]:
    return {Path(entry.name).stem: Path(str(entry)) for entry in (files("sunfed_data") / "profiles").iterdir()}


def load_profile(name_or_path: str) -> Profile:
    path = _bundled().get(name_or_path, Path(name_or_path))
    if not path.is_file():
        raise InputError(f"profile = {name_or_path!r}: no such file. Give a path, or one of: {', '.join(_bundled())}.")
    return validate(Profile, read_toml(path), path)
