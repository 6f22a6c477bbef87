"""The partition of `-t` into rounds, and the merging of tasks from several sweep tables."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from benchmark.core.config import Config
from benchmark.grid.expand import expand_tasks_by_model
from benchmark.grid.options import build_sweep
from benchmark.grid.tasks import Task

SWEEP_TABLES = st.fixed_dictionaries(
    {"sequence_lengths": st.lists(st.integers(1, 4), min_size=1), "models": st.sampled_from("ab")},
    optional={
        "tolerance": st.sampled_from([0.01, 0.5]),
        "test_times": st.sampled_from([2, 50]),
        "profile": st.booleans(),
        "triton_repository": st.sampled_from("xy"),
    },
)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 5000))
def test_test_times_is_partitioned_evenly_across_rounds(test_times):
    task = Task(Config("m", "torch"), (), build_sweep({"test_times": test_times}))
    call_counts = [task.get_call_count(round_index) for round_index in range(task.rounds)]
    assert sum(call_counts) == test_times
    assert len(call_counts) == min(4, math.ceil(test_times / 10))
    assert max(call_counts) - min(call_counts) <= 1


@settings(derandomize=True, deadline=None)
@given(st.lists(SWEEP_TABLES, min_size=1, max_size=5))
def test_merged_tasks_contain_each_cell_once_and_satisfy_every_table(tables):
    sweeps = [build_sweep(table) for table in tables]
    tasks = [task for model_tasks in expand_tasks_by_model(sweeps).values() for task in model_tasks]
    task_by_cell = {(task.config, shape): task for task in tasks for shape in task.shapes}
    assert len(task_by_cell) == sum(len(task.shapes) for task in tasks)
    for sweep in sweeps:
        [[unmerged_task]] = expand_tasks_by_model([sweep]).values()
        for shape in unmerged_task.shapes:
            merged_task = task_by_cell[unmerged_task.config, shape]
            assert merged_task.tolerance <= unmerged_task.tolerance
            assert merged_task.rounds >= unmerged_task.rounds
            assert (merged_task.sweep.timing.test_times or 0) >= (sweep.timing.test_times or 0)
            assert merged_task.sweep.timing.profile >= sweep.timing.profile
            assert set(merged_task.exports) >= set(unmerged_task.exports)
