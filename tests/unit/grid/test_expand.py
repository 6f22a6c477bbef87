"""The expansion of options into Configs and cells."""

import pytest

import benchmark
from benchmark.core.config import format_label
from benchmark.grid.expand import expand_tasks_by_model
from benchmark.grid.options import build_sweep


def expand_configs(**options):
    tasks_by_model = expand_tasks_by_model([build_sweep({"models": "m"} | options)])
    return [task.config for tasks in tasks_by_model.values() for task in tasks]


def test_grid_above_cell_limit_raises_usage_error():
    with pytest.raises(benchmark.UsageError, match="at most 100,000 cells"):
        expand_configs(batch_sizes=range(1, 60_000), sequence_lengths=range(1, 60_000))


def test_inapplicable_option_adds_no_config():
    configs = expand_configs(
        engines=["onnxruntime", "torch"],
        precision=["fp32", "int8"],
        optimizer_info=["by_script", "no_opt"],
        int8_recipe=["per_token", "per_tensor"],
        compile_mode=["default", "max-autotune"],
    )
    assert [config.engine for config in configs].count("torch") == 3
    assert len(configs) == 9
    assert len({format_label(config) for config in configs}) == 9


def test_squad_model_name_selects_question_answering_class():
    assert expand_configs(models="a/b-squad")[0].model_class == "AutoModelForQuestionAnswering"


def test_disable_fusion_flag_has_no_effect_with_no_opt():
    assert expand_configs(optimizer_info="no_opt", disable_attention=True) == expand_configs(optimizer_info="no_opt")


def test_python_api_accepts_and_validates_cli_options():
    frame = benchmark.run(models="m", engines=["onnxruntime", "torch"], num_threads=[1, 2], dry_run=True)
    assert len(frame) == 2 * 2 * 7
    with pytest.raises(benchmark.UsageError, match="did you mean batch_sizes"):
        benchmark.run(batch_size=1)
    with pytest.raises(benchmark.UsageError, match="an integer"):
        benchmark.run(batch_sizes=[True])
