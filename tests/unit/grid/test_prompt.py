"""The option `--prompt`, from a Sweep to its Configs."""

import json

import pytest

from benchmark.analysis.limits import Limits
from benchmark.core.config import PROBLEM_KEY, Config
from benchmark.core.errors import UsageError
from benchmark.grid.expand import expand_tasks
from benchmark.grid.options import build_sweep
from benchmark.grid.sweep_file import read_sweeps
from benchmark.tuning.request import TuneRequest

PROMPTS = ("Instruct: find a passage\nQuery: ", "")


def test_config_has_verbatim_prompts_without_data(tmp_path):
    (tmp_path / "sweep.toml").write_text(f"models = 'm'\nprompt = {json.dumps(PROMPTS)}")
    [task] = expand_tasks(read_sweeps(tmp_path / "sweep.toml", {}))
    assert task.config.prompts == PROMPTS
    assert task.config.reset_data_fields().prompts == PROMPTS
    assert task.config.to_dict(PROBLEM_KEY)["prompt"] == json.dumps(PROMPTS)


def test_config_id_omits_empty_prompt():
    assert Config("m", "torch").prompts == ()
    assert "prompt" not in Config("m", "torch").get_non_default_values()


def test_tune_request_keeps_prompts_when_resumed(tmp_path):
    options = {"models": "m", "prompt": PROMPTS, "output_dir": tmp_path}
    run_directory = TuneRequest.from_options(options, Limits(), 10, "").save_request()
    assert build_sweep(TuneRequest.load_request(run_directory).shared_options).dataset.prompt == PROMPTS


def test_build_sweep_rejects_three_prompts():
    with pytest.raises(UsageError, match="--prompt takes one prefix, or two"):
        build_sweep({"prompt": ["a", "b", "c"]})
