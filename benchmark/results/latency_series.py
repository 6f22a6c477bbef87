"""The medians of a cell's rounds and bursts, and their format in text columns."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

BurstMedians = dict[int, list[float]]
"""The median of each burst in milliseconds, by the `group` of its round."""
BURSTS_PATTERN = r"(#\d+( [\d.]+(e[-+]\d+)?)+ ?)+"
ROUND_MEDIAN_FORMAT, BURST_FORMAT = ".6g", ".5g"


class LatencySeries(NamedTuple):
    """The numbers in the three text columns of the same names."""

    round_medians_ms: list[float]
    bursts_ms: BurstMedians
    control_bursts_ms: BurstMedians

    @classmethod
    def from_measurements(
        cls, round_medians_ms: list[float], bursts_ms: BurstMedians, control_bursts_ms: BurstMedians
    ) -> "LatencySeries":
        """Round to the digits that the columns store, so that a run and its CSV give the same statistics."""
        rounded_medians = [float(format(ms, ROUND_MEDIAN_FORMAT)) for ms in round_medians_ms]
        return cls(rounded_medians, _round_bursts(bursts_ms), _round_bursts(control_bursts_ms))

    def to_columns(self) -> dict[str, Any]:
        return {
            "round_medians_ms": " ".join(format(ms, ROUND_MEDIAN_FORMAT) for ms in self.round_medians_ms),
            "bursts_ms": format_bursts(self.bursts_ms),
            "control_bursts_ms": format_bursts(self.control_bursts_ms),
        }


def _round_bursts(bursts: BurstMedians) -> BurstMedians:
    return {group: [float(format(ms, BURST_FORMAT)) for ms in medians] for group, medians in bursts.items()}


def format_bursts(bursts: Mapping[int, Sequence[float]]) -> str:
    return " ".join(
        f"#{group} " + " ".join(format(ms, BURST_FORMAT) for ms in medians) for group, medians in bursts.items()
    )


def parse_bursts(text: str) -> BurstMedians:
    return {int(group): list(map(float, medians)) for group, *medians in map(str.split, text.split("#")[1:])}
