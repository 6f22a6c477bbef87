"""Declarations of results columns, which drive the CSVs, `load`, `compare`, `recommend` and the docs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import partial
from operator import itemgetter
from typing import Any, get_args, get_type_hints


class Better(Enum):
    LOWER = "lower"
    HIGHER = "higher"


@dataclass(frozen=True)
class Column:
    name: str
    kind: type
    text: str
    """The column's description in the docs."""
    evidence: bool = field(default=False, kw_only=True)
    """Whether recommendations and plans include this column."""


@dataclass(frozen=True)
class Metric(Column):
    """A column with a measured value. An engine or a workload reports it in each round, unless `derive` is set."""

    unit: str = ""
    better: Better | None = None
    combine: Callable[[Sequence[Any]], Any] = itemgetter(0)
    """Reduces a cell's per-round values to one. Defaults to the first, whose round has the most thorough check."""
    derive: Callable[[Any], Any] | None = None
    """Computes the value from the `Row` of a timed cell."""
    steady: bool = False
    """Whether the value is independent of timing, and therefore reproducible across runs."""

    def format_value(self, value: float | None) -> str:
        """Return `value` with 4 significant digits and the unit, or "" for None."""
        return "" if value is None else f"{float(f'{value:.4g}'):g} {self.unit}".strip()


def define_column(description: str, default: Any = "", evidence: bool = False) -> Any:
    """Return a dataclass field that is also a Column. The field's annotation determines the column's type."""
    return field(default=default, metadata={"column": partial(Column, text=description, evidence=evidence)})


def define_metric(description: str, unit: str = "", better: Better | None = None, **metric_options: Any) -> Any:
    """Return a dataclass field that is also a Metric, with the default None."""
    metric_factory = partial(Metric, text=description, unit=unit, better=better, **metric_options)
    return field(default=None, metadata={"column": metric_factory})


def get_columns(dataclass_type: Any) -> dict[str, Column]:
    """Return the columns that `dataclass_type` declares, by name."""
    type_hints = get_type_hints(dataclass_type)
    columns = {}
    for column_field in fields(dataclass_type):
        if "column" in column_field.metadata:
            # `float | None` maps to float.
            value_type, *_ = get_args(type_hints[column_field.name]) or [type_hints[column_field.name]]
            columns[column_field.name] = column_field.metadata["column"](
                column_field.name, str if issubclass(value_type, str) else value_type
            )
    return columns
