"""Creation and dispatch of a run's events."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from benchmark.core.config import Config
from benchmark.core.errors import UsageError
from benchmark.core.events import Activity, Listener
from benchmark.core.status import Status
from benchmark.core.version import VERSION
from benchmark.results.run_state import Cell, Event, Profile, Round, RunState, get_timestamp
from exporters.cache.store import Artifact
from exporters.spec import Shape

if TYPE_CHECKING:
    from exporters.cache.metadata import EngineArtifactMetadata


class Recorder:
    """Passes each event to the sinks, the first of which persists it, and then to the run state."""

    def __init__(self, run_state: RunState, sinks: Sequence[Callable[[Event], None]], notify: Listener) -> None:
        self.run_state = run_state
        self.sinks = sinks
        self.notify = notify
        self.host_name = ""

    def add_event(self, event: Event) -> None:
        event = {**event, "time": event.get("time") or get_timestamp()}
        for sink in self.sinks:
            sink(event)
        self.run_state.apply_event(event)

    def report_activity(self, activity: str) -> None:
        self.notify(Activity(activity))

    def get_cell(self, config: Config, shape: Shape) -> Cell:
        return self.run_state.cells[config.id, shape]

    def record_host(self, details: dict[str, Any], versions: dict[str, str]) -> None:
        """Record the host on which the subsequent Configs are measured."""
        self.host_name = details["name"]
        self.add_event({"type": "host", "details": details, "versions": versions, "release": VERSION})

    def add_cells(self, config: Config, shapes: Iterable[Shape], metadata: dict[str, Any]) -> None:
        """Record a cell for each shape. Raise UsageError if the checkpoint or versions differ from those recorded."""
        previous_metadata = self.run_state.metadata.get(config.id, {})
        for name, description in (("checkpoint", config.model_name), ("versions", "the baseline's environment")):
            if name in previous_metadata and name in metadata and previous_metadata[name] != metadata[name]:
                raise UsageError(f"{description} has changed since this run began: start a new run")
        event = {"type": "plan", "config": config.id, "fields": config.to_dict(), "shapes": list(shapes)}
        self.add_event(event | {"facts": metadata | {"host": self.host_name}})

    def record_artifact(
        self, config: Config, shapes: Iterable[Shape], artifact: "Artifact[EngineArtifactMetadata]"
    ) -> None:
        metadata = {"artifact": str(artifact.path), "size_mb": artifact.size_bytes / 1e6}
        metadata |= artifact.metadata.get("columns", {})
        self.add_event({"type": "artifact", "config": config.id, "shapes": list(shapes), "facts": metadata})

    def record_retry(self, config: Config, shape: Shape) -> None:
        """Discard a cell, so that it can be added and measured again."""
        self.add_event({"type": "retry", "config": config.id, "shape": shape})

    def record_round(self, config: Config, shape: Shape, result: Round) -> None:
        self.add_event({"type": "round", "config": config.id, "shape": shape, **vars(result)})

    def record_profile(self, profile: Profile) -> None:
        operators = [operator_time._asdict() for operator_time in profile.operators]
        self.add_event({"type": "profile", **vars(profile), "config": profile.config.id, "operators": operators})

    def finalize_cells(self, config: Config, shapes: Iterable[Shape], status: Status, reason: str) -> None:
        """Set the cells' final status, after which they get no more rounds. An existing status and reason are kept."""
        reason = config.redact_secrets(reason)
        for shape in shapes:
            if not self.get_cell(config, shape).status:
                self.add_event(
                    {"type": "status", "config": config.id, "shape": shape, "status": status, "reason": reason}
                )
