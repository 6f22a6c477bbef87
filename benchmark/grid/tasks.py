"""Task, and the merging of Tasks so that a cell requested several times is measured once, to all requirements."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from benchmark.core.config import Config
from benchmark.core.sweep import Sweep
from benchmark.engines.entry import GraphExport
from exporters.data.dataset import Dataset
from exporters.spec import Shape

UNTIMED = Shape(0, 0)
"""The Shape of the single cell of `-b 0`."""
DEFAULT_ROUNDS, DEFAULT_BASELINE_ROUNDS = 4, 6
MIN_LOAD_ROUNDS, MAX_LOAD_ROUNDS, MIN_BURST_REQUESTS = 2, 3, 300
"""A burst starts with an empty queue, so many short ones would shorten the tail. Two give only a wide interval."""
DEFAULT_REQUESTS, MIN_REQUESTS, MAX_REQUESTS = 1000, 10, 100_000
MIN_LOAD_SECONDS, MAX_LOAD_SECONDS = 4, 30
"""Without `-t`, a cell under load has DEFAULT_REQUESTS, or as many as arrive within these bounds."""


@dataclass(frozen=True)
class Task:
    """One Config, its requested Shapes, and the Sweep that specifies how to measure them."""

    config: Config
    shapes: tuple[Shape, ...]
    sweep: Sweep
    exports: tuple[GraphExport, ...] = ()
    unresolved_fields: tuple[str, ...] = ()
    """Config fields to infer from the checkpoint. They have default values until the checkpoint is read."""
    dataset: Dataset | None = None
    calibration: Dataset | None = None

    @property
    def is_timed(self) -> bool:
        return self.shapes != (UNTIMED,)

    @property
    def rounds(self) -> int:
        timing = self.sweep.timing
        default_rounds = DEFAULT_BASELINE_ROUNDS if timing.baseline_python else DEFAULT_ROUNDS
        if self.config.request_rate:
            default_rounds = min(max(MIN_LOAD_ROUNDS, self.request_count // MIN_BURST_REQUESTS), MAX_LOAD_ROUNDS)
        max_rounds = math.ceil(timing.test_times / 10) if timing.test_times else default_rounds
        return timing.rounds or min(default_rounds, max_rounds)

    @property
    def request_count(self) -> int:
        """The number of requests in all rounds under `--request_rate`."""
        rate = self.config.request_rate
        count = min(max(DEFAULT_REQUESTS, rate * MIN_LOAD_SECONDS), rate * MAX_LOAD_SECONDS, MAX_REQUESTS)
        return self.sweep.timing.test_times or max(math.ceil(count), MIN_REQUESTS, self.sweep.timing.rounds or 0)

    @property
    def tolerance(self) -> float:
        return self.config.tolerance if self.sweep.timing.tolerance is None else self.sweep.timing.tolerance

    def get_call_count(self, round_index: int) -> int | None:
        """Return the number of the `-t` calls that round `round_index` makes, or None if `-t` is not set."""
        total = self.sweep.timing.test_times
        return None if total is None else len(get_partition_indices(total, round_index, self.rounds))

    def get_request_count(self, round_index: int) -> int:
        """Return the number of requests in round `round_index` under `--request_rate`."""
        return len(get_partition_indices(self.request_count, round_index % self.rounds, self.rounds))


def get_partition_indices(total: int, partition_index: int, partition_count: int) -> range:
    """Return the indices below `total` that round-robin assignment puts in partition `partition_index`."""
    return range(partition_index, total, partition_count)


def merge_tasks(tasks: Iterable[Task]) -> list[Task]:
    """Return Tasks that contain each cell of `tasks` exactly once.

    Cells with the same Config and measurement settings share a Task, in ascending order of size.
    """
    task_by_cell: dict[tuple[Config, tuple[str, ...], Shape], Task] = {}
    for task in tasks:
        merged_by_settings: dict[tuple[Any, ...], Task] = {_get_settings_key(task): task}
        for shape in task.shapes:
            if (existing := task_by_cell.setdefault((task.config, task.unresolved_fields, shape), task)) is not task:
                if (settings_key := _get_settings_key(existing)) not in merged_by_settings:
                    merged_by_settings[settings_key] = _merge_settings(existing, task)
                task_by_cell[task.config, task.unresolved_fields, shape] = merged_by_settings[settings_key]

    groups: dict[tuple[Any, ...], tuple[Task, list[Shape]]] = {}
    for (config, unresolved_fields, shape), cell_task in task_by_cell.items():
        group_key = config, unresolved_fields, shape == UNTIMED, _get_settings_key(cell_task)
        groups.setdefault(group_key, (cell_task, []))[1].append(shape)
    return [
        replace(cell_task, shapes=tuple(sorted(shapes, key=get_shape_sort_key)))
        for cell_task, shapes in groups.values()
    ]


def get_shape_sort_key(shape: Shape) -> tuple[int, ...]:
    """Sort by ascending size: an engine retains a large shape's memory, which would inflate a later shape's peak."""
    return shape.batch_size * shape.sequence_length, shape.sequence_length, shape.batch_size


def _get_settings_key(task: Task) -> tuple[Any, ...]:
    """Return the settings that are not Config fields and may differ between the tables of a sweep file."""
    model, timing, run = task.sweep.model, task.sweep.timing, task.sweep.run
    return task.exports, timing, model.components, model.trust_remote_code, model.cache_dir, run.overwrite, run.onnx_dir


def _merge_settings(first: Task, second: Task) -> Task:
    """Return a Task with the stricter tolerance, the longer measurement, and the checks and exports of both Tasks."""
    timings = first.sweep.timing, second.sweep.timing
    target_ci = min((timing.target_ci for timing in timings if timing.target_ci), default=None)
    test_times = max(timing.test_times or 0 for timing in timings)
    rounds = max(first.rounds, second.rounds)
    merged_timing = replace(
        timings[0],
        tolerance=min(first.tolerance, second.tolerance),
        target_ci=target_ci,
        test_times=max(test_times, rounds) if test_times and not target_ci else None,
        rounds=rounds,
        timeout=max(timing.timeout for timing in timings),
        validate_onnx=any(timing.validate_onnx for timing in timings),
        profile=any(timing.profile for timing in timings),
    )
    models = first.sweep.model, second.sweep.model
    components = [model.components for model in models if model.components is not None]
    merged_model = replace(
        models[0],
        components=sum(components, ()) if components else None,
        trust_remote_code=any(model.trust_remote_code for model in models),
    )
    merged_run = replace(first.sweep.run, overwrite=first.sweep.run.overwrite or second.sweep.run.overwrite)
    sweep = replace(first.sweep, model=merged_model, timing=merged_timing, run=merged_run)
    return replace(first, sweep=sweep, exports=tuple(dict.fromkeys(first.exports + second.exports)))
