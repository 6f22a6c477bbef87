"""Grouping of rows and other values by key."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from benchmark.results.row import Row

KeyT = TypeVar("KeyT")
ValueT = TypeVar("ValueT")


def get_row_key(row: Row | Mapping[str, Any], names: Iterable[str]) -> tuple[Any, ...]:
    return tuple(row[name] for name in names)


def group_rows(rows: Iterable[Row], names: Sequence[str]) -> dict[tuple[Any, ...], list[Row]]:
    """Group `rows` by their values in the columns `names`, keeping their order."""
    return group_values((get_row_key(row, names), row) for row in rows)


def group_values(items: Iterable[tuple[KeyT, ValueT]]) -> dict[KeyT, list[ValueT]]:
    """Return the values of the (key, value) pairs in `items` by key, keeping their order."""
    groups = defaultdict(list)
    for key, value in items:
        groups[key].append(value)
    return dict(groups)
