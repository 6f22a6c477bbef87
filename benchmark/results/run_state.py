"""The state of a run, accumulated from its events. docs/record.md specifies the event format."""

import itertools
import re
import shlex
import statistics
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, NamedTuple

from benchmark.core.config import Config
from benchmark.core.status import Status
from exporters.spec import Shape

Event = dict[str, Any]


@dataclass(frozen=True)
class Round:
    """One measurement of one cell in one worker. The field names are keys of the `round` event."""

    samples_ns: list[int]
    mismatch: str
    observed: dict[str, Any]
    """Measured values by column name."""
    series: dict[str, list[float]] = field(default_factory=dict)
    """One value for each sample, by metric name."""
    contention: float | None = None
    probe_ms: float | None = None
    """The probe time, which releases up to 0.2.0 recorded instead of the control."""
    group: int = 0
    """Equal for rounds whose bursts were interleaved."""
    bursts: list[int] = field(default_factory=list)
    """The sample count of each burst."""
    control: str = ""
    control_ns: list[int] = field(default_factory=list)
    """The control's time for each burst."""
    reused: bool = False
    variables: str = ""

    def get_burst_samples(self) -> list[list[int]]:
        samples = iter(self.samples_ns)
        return [list(itertools.islice(samples, count)) for count in self.bursts]

    def get_reported_values(self) -> dict[str, Any]:
        """Return the observed values that are not None, and the median of each series, by column name."""
        observed = {name: value for name, value in self.observed.items() if value is not None}
        return observed | {name: statistics.median(values) for name, values in self.series.items()}


ROUND_FIELDS = tuple(round_field.name for round_field in fields(Round))


class OperatorTime(NamedTuple):
    operator: str
    provider: str
    ms: float


@dataclass(frozen=True)
class Profile:
    config: Config
    shape: Shape
    operators: list[OperatorTime]
    trace: str
    reason: str

    def get_time_share(self, operator_time: OperatorTime) -> float:
        return operator_time.ms / sum(entry.ms for entry in self.operators)


@dataclass
class Cell:
    config: Config
    shape: Shape
    rounds: list[Round] = field(default_factory=list)
    status: Status | None = None
    """Set when the cell is finalized for a reason other than having completed all its rounds."""
    reason: str = ""
    time: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    """Overrides the Config's metadata: the tolerance, the GPU and the graph can differ between cells."""

    @property
    def has_reused_worker(self) -> bool:
        return any(cell_round.reused for cell_round in self.rounds)

    @property
    def has_latency(self) -> bool:
        """False for an untimed cell, and for one whose last round was overloaded."""
        return bool(self.rounds and self.rounds[-1].samples_ns)

    def get_bursts_ms(self) -> dict[int, list[float]]:
        """Return the burst medians of each round, by the round's `group`."""
        return {
            cell_round.group: [statistics.median(samples) / 1e6 for samples in cell_round.get_burst_samples()]
            for cell_round in self.rounds
            if cell_round.bursts
        }

    def get_round_medians_ms(self) -> list[float]:
        return [statistics.median(cell_round.samples_ns) / 1e6 for cell_round in self.rounds if cell_round.samples_ns]


class RunState:
    """The hosts, Configs and cells of one run, built by applying its events in order."""

    def __init__(self) -> None:
        self.header: Event = {}
        self.hosts: dict[str, Event] = {}
        self.configs: dict[str, Config] = {}
        self.metadata: dict[str, dict[str, Any]] = {}
        """By Config id: the latest column values recorded for any of its cells."""
        self.config_ids: dict[Config, str] = {}
        self.cells: dict[tuple[str, Shape], Cell] = {}
        self.other_events: list[Event] = []
        """Events that do not contribute to any cell."""

    def apply_event(self, event: Event) -> None:
        match event["type"]:
            case "run":
                self.header = event
            case "host":
                self.hosts[event["details"]["name"]] = event
            case "plan":
                config = self.configs[event["config"]] = Config.from_dict(event["fields"])
                self.config_ids[config] = event["config"]
                self.metadata.setdefault(event["config"], {}).update(event["facts"])
                for shape in event["shapes"]:
                    self.cells.setdefault((event["config"], Shape(*shape)), Cell(config, Shape(*shape)))
                self._update_cell_metadata(event)
            case "artifact":
                self.metadata[event["config"]].update(event["facts"])
                self._update_cell_metadata(event)
            case "retry":
                del self.cells[event["config"], Shape(*event["shape"])]
            case "round":
                cell_round = Round(**{name: event[name] for name in ROUND_FIELDS if name in event})
                self._touch_cell(event).rounds.append(cell_round)
            case "status":
                cell = self._touch_cell(event)
                cell.status, cell.reason = Status(event["status"]), event["reason"]
            case "restart":
                discarded_ids = {key for key, config in self.configs.items() if config.model == event["model"]}
                self.cells = {key: cell for key, cell in self.cells.items() if key[0] not in discarded_ids}
                self.metadata = {key: metadata for key, metadata in self.metadata.items() if key not in discarded_ids}
                self.other_events = [other for other in self.other_events if other.get("config") not in discarded_ids]
            case _:
                self.other_events.append(event)

    def get_cell_metadata(self, cell: Cell) -> dict[str, Any]:
        """Return the metadata of `cell`. Its `versions` are those of its environment, or else of its host."""
        metadata = self.metadata[self.config_ids[cell.config]] | cell.metadata
        return {"versions": self.hosts[metadata["host"]]["versions"]} | metadata

    @property
    def has_ended(self) -> bool:
        """Whether the run is finished. A run that is resumed after its `end` event is unfinished until the next one."""
        return bool(self.other_events) and self.other_events[-1]["type"] == "end"

    def get_last_group(self) -> int:
        return max((result.group for cell in self.cells.values() for result in cell.rounds), default=0)

    def get_profiles(self) -> list[Profile]:
        return [
            Profile(
                config=self.configs[event["config"]],
                shape=Shape(*event["shape"]),
                operators=[OperatorTime(**operator_fields) for operator_fields in event["operators"]],
                trace=event["trace"],
                reason=event["reason"],
            )
            for event in self.other_events
            if event["type"] == "profile"
        ]

    def _update_cell_metadata(self, event: Event) -> None:
        for shape in event.get("shapes", ()):
            self.cells[event["config"], Shape(*shape)].metadata.update(event["facts"])

    def _touch_cell(self, event: Event) -> Cell:
        """Return the cell that `event` refers to, after setting its time to the event's."""
        cell = self.cells[event["config"], Shape(*event["shape"])]
        cell.time = event["time"]
        return cell


def format_tags(header: Event) -> str:
    """Return the `tags` column of the run with `header`: KEY=VALUE pairs, which `shlex.split` separates."""
    tags = header["sweeps"][0].get("tag", ()) if header.get("sweeps") else ()
    return " ".join(shlex.quote(tag) if re.search(r"""[\s'"\\]""", tag) else tag for tag in tags)


def get_timestamp() -> str:
    """Return the local time in ISO 8601 format, with its UTC offset."""
    return datetime.now().astimezone().isoformat(" ", "seconds")
