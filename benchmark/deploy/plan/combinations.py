"""Selection of a Config for each part of a model, and measurement and evaluation of the combination."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from benchmark.analysis.limits import Limits
from benchmark.analysis.recommend import Decision, get_rejection_reason, make_decision
from benchmark.analysis.rows import CANDIDATE_GROUP_FIELDS, get_config_label
from benchmark.core.config import EAGER, PROBLEM_FIELDS, Config, Role, get_role_fields
from benchmark.core.status import Status
from benchmark.deploy.plan.setups import ModelSetup
from benchmark.results.grouping import get_row_key, group_rows
from benchmark.results.row import Row
from exporters.spec import Device, Shape

PROCESS_FIELDS = get_role_fields(Role.PROCESS)
"""The parts run in one process, so they share these fields."""
FULL_MODEL_FIELDS = tuple(name for name in CANDIDATE_GROUP_FIELDS if name != "component")
MeasureFunction = Callable[[Mapping[ModelSetup, Sequence[Shape]]], Mapping[tuple[ModelSetup, Shape], Row]]


@dataclass(frozen=True)
class PartCombination:
    """A Config for each part, with the rows of the combination, eager and the full model from the same rounds."""

    part_rows: Sequence[Row]
    setup: ModelSetup
    row: Row
    eager_row: Row
    full_model_row: Row | None

    def get_rejection_reason(self, limits: Limits) -> str:
        """Return why the combination should not be deployed, or an empty string if it should."""
        for name, row in (("it", self.row), ("eager", self.eager_row)):
            if row.status is not Status.OK:
                return f"{name} ended as {row.status}: {row.reason}"
        if reason := limits.get_violation(self.row):
            return reason
        if not limits.get_violation(self.eager_row) and (
            reason := get_rejection_reason(self.row, self.eager_row, limits)
        ):
            return reason
        if (
            self.full_model_row
            and self.full_model_row.status is Status.OK
            and self.full_model_row.latency <= self.row.latency
        ):
            return (
                f"the whole model on {get_config_label(self.full_model_row)} is "
                f"{self.row.latency / self.full_model_row.latency:.2f}x faster"
            )
        return ""


def group_parts_by_model(decisions: Sequence[Decision]) -> dict[tuple[object, ...], list[Decision]]:
    """Group the decisions for parts by their FULL_MODEL_FIELDS. A part nested in another part is omitted."""
    groups: dict[tuple[object, ...], list[Decision]] = defaultdict(list)
    for decision in sorted(decisions, key=lambda part: part.config.component):  # A module sorts before its submodules.
        if (name := decision.config.component) and decision.choice:
            outer_parts = groups[get_row_key(decision.rows[0], FULL_MODEL_FIELDS)]
            if not any(name.startswith(f"{outer_part.config.component}.") for outer_part in outer_parts):
                outer_parts.append(decision)
    return dict(groups)


def select_part_rows(parts: Sequence[Decision], limits: Limits) -> list[Row]:
    """Return a row for each part, from the device and thread count that minimize their total latency."""
    candidates = []
    for rows in group_rows((row for part in parts for row in part.rows), PROCESS_FIELDS).values():
        decisions = [
            make_decision(component_rows, limits) for component_rows in group_rows(rows, ["component"]).values()
        ]
        part_rows = [decision.choice for decision in decisions if decision.choice]
        if len(part_rows) == len(parts):
            candidates.append(part_rows)
    return min(candidates, key=lambda part_rows: sum(row.latency for row in part_rows), default=[])


def measure_combinations(
    decision_groups: Mapping[int, tuple[Decision, Sequence[Decision]]], limits: Limits, measure: MeasureFunction
) -> dict[int, PartCombination]:
    """Measure the best combination for each of `decision_groups`: a full model's decision with those of its parts.

    Errors accumulate across parts, so a combination over the error limit is retried with half the limit per part.
    """
    combinations: dict[int, PartCombination] = {}
    for part_limits in (limits, replace(limits, max_error=limits.error_limit / 2)):
        pending = {}
        for key, (full_model, parts) in decision_groups.items():
            previous, part_rows = combinations.get(key), select_part_rows(parts, part_limits)
            should_retry = (
                previous and (previous.row.relative_error or 0) > limits.error_limit and part_rows != previous.part_rows
            )
            if (should_retry or part_limits is limits) and not all(row.config.is_eager for row in part_rows):
                pending[key] = (full_model, part_rows, _create_setups(full_model, part_rows))
        shapes_by_setup = defaultdict(list)
        for full_model, _, setups in pending.values():
            for setup in dict.fromkeys(filter(None, setups)):
                shapes_by_setup[setup].append(full_model.shape)
        rows = measure(shapes_by_setup) if shapes_by_setup else {}
        for key, (full_model, part_rows, (combined_setup, eager_setup, full_model_setup)) in pending.items():
            full_model_row = rows[full_model_setup, full_model.shape] if full_model_setup else None
            combinations[key] = PartCombination(
                part_rows,
                combined_setup,
                rows[combined_setup, full_model.shape],
                rows[eager_setup, full_model.shape],
                full_model_row,
            )
    return combinations


def _create_setups(full_model: Decision, part_rows: Sequence[Row]) -> tuple[ModelSetup, ModelSetup, ModelSetup | None]:
    """Return the setups of the combination, of eager, and of the choice for the full model."""
    process_values = part_rows[0].config.to_dict(PROCESS_FIELDS)
    if process_values["device"] != Device.CUDA:
        process_values |= {"device": Device.CPU, "device_id": 0}
    eager_config = Config.from_dict(full_model.config.to_dict(PROBLEM_FIELDS) | process_values | {"engine": EAGER})
    combined_setup = ModelSetup(eager_config, tuple(row.config for row in part_rows if not row.config.is_eager))
    full_model_setup = ModelSetup(full_model.choice.config) if full_model.choice else None
    return combined_setup, ModelSetup(full_model.eager.config if full_model.eager else eager_config), full_model_setup
