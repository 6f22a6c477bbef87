"""Exit codes of `compare`: 0 only when the result is conclusive, 1 for a regression, 3 when inconclusive."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest

import benchmark
from tests.support.comparison import LOAD_FAILURE_COLUMNS, OTHER_MODEL_CONFIGS, get_regressed_configs, save_history
from tests.support.factories import make_row, save_rows
from tests.support.history_factory import CONFIGS, make_night, make_slowdown

OUTCOME_BY_EXIT_CODE = {0: "no regression", 1: "regression", 3: "inconclusive"}


class CompareResult(NamedTuple):
    exit_code: int
    stdout: str


@pytest.fixture
def run_compare(run_command, working_directory):
    """Run `compare` on two frames. Assert that every format and the Python API agree with the exit code."""

    def compare_frames(baseline, candidate, *flags):
        baseline_path = save_history(baseline, working_directory / "old.csv")
        candidate_path = save_history(candidate, working_directory / "new.csv")
        arguments = ["compare", baseline_path, candidate_path, *flags]
        exit_code, stdout, _ = run_command(*arguments)
        markdown = run_command(*arguments, "--format", "markdown")[1]
        document = json.loads(run_command(*arguments, "--format", "json")[1], parse_constant=pytest.fail)
        assert document["outcome"] == OUTCOME_BY_EXIT_CODE[exit_code]
        assert ("No regression" in stdout) == (exit_code == 0)
        assert ("No regression" in markdown) == (exit_code == 0)
        if not flags:
            comparison = benchmark.compare(baseline, candidate)
            assert exit_code == (1 if comparison.regression.any() else 3 if comparison.inconclusive.any() else 0)
            assert list(comparison.inconclusive) == [cell["inconclusive"] for cell in document["cells"]]
        return CompareResult(exit_code, stdout)

    return compare_frames


def test_compare_exits_0_for_equivalent_runs(run_compare):
    assert run_compare(make_night(0), make_night(1)).exit_code == 0
    assert run_compare(make_night(0, noise=0.06), make_night(1, noise=0.06)).exit_code == 0


def test_compare_exits_3_with_one_round(run_compare):
    result = run_compare(make_night(0, rounds=1), make_night(1, lambda *_: 7, rounds=1))
    assert result.exit_code == 3
    assert "--rounds" in result.stdout


def test_compare_exits_1_when_mean_rises_and_medians_do_not(run_compare):
    candidate = make_night(1)
    candidate = candidate.assign(average_latency_ms=candidate.average_latency_ms * 3)
    assert run_compare(make_night(0), candidate).exit_code == 1


def test_compare_exits_3_when_host_is_twice_as_slow(run_compare):
    assert run_compare(make_night(0), make_night(1, load=2)).exit_code == 3


def test_compare_exits_0_when_slowdown_over_50_percent_is_under_threshold(run_compare):
    assert run_compare(make_night(0), make_night(1, lambda *_: 1.6), "--threshold", 1).exit_code == 0


def test_compare_exits_1_or_3_when_candidate_is_unfinished(run_compare):
    result = run_compare(make_night(0), make_night(1, configs=CONFIGS[:2], unfinished=True))
    assert result.exit_code == 3
    assert "--resume" in result.stdout
    assert run_compare(make_night(0), make_night(1, configs=OTHER_MODEL_CONFIGS, unfinished=True)).exit_code == 3
    assert run_compare(make_night(0), make_night(1, make_slowdown(CONFIGS[0], 2), unfinished=True)).exit_code == 1
    assert run_compare(make_night(0, unfinished=True), make_night(1)).exit_code == 0


@pytest.mark.parametrize("last_event_type", ["run", "plan", "round"])
def test_compare_exits_3_when_latest_run_was_killed(
    run_benchmark, run_command, get_tiny_model, working_directory, last_event_type
):
    run_benchmark(get_tiny_model("bert"), record="complete.jsonl", output_dir="tables", rounds=2)
    events = [json.loads(line) for line in Path("complete.jsonl").read_text().splitlines()]
    event_count = [event["type"] for event in events].index(last_event_type) + 1
    overrides = {"run_id": "latest", "time": "2099-01-01 02:00:00+00:00"}
    Path("killed.jsonl").write_text("".join(json.dumps(event | overrides) + "\n" for event in events[:event_count]))
    for sources in ((working_directory, working_directory), ("complete.jsonl", "killed.jsonl")):
        exit_code, stdout, _ = run_command("compare", *sources)
        assert exit_code == 3
        assert "latest is unfinished" in stdout
        assert "No regression" not in stdout
    frame = benchmark.load(working_directory)
    assert benchmark.compare(frame, frame).doubt.str.contains("latest is unfinished").all()


def test_compare_ignores_empty_run_before_latest_run(run_command, working_directory):
    header = {"type": "run", "format": 2, "run_id": "empty", "time": "2027-01-01 12:00:00+00:00"}
    Path("empty.jsonl").write_text(json.dumps(header) + "\n")
    save_history(pd.concat([make_night(0), make_night(1)]), working_directory / "nights.csv")
    assert run_command("compare", working_directory, working_directory)[0] == 0


def test_compare_exits_1_when_vision_model_no_longer_loads(
    run_benchmark, run_command, get_tiny_model, working_directory
):
    model_directory = shutil.copytree(get_tiny_model("vit"), working_directory / "vit")
    assert run_benchmark(str(model_directory), engines="torch").sequence_length.tolist() == [0]
    shutil.rmtree(model_directory)
    run_benchmark(str(model_directory), engines="torch")
    exit_code, stdout, _ = run_command("compare", "csv", "csv")
    assert exit_code == 1
    assert "was ok, is failed" in stdout
    assert benchmark.recommend("csv").config.tolist() == [""]


@pytest.mark.parametrize(
    "resolved_fields", [{"model_class": "AutoModelForCTC"}, {"inputs": 3}, {"adapter": True}, {"component": "encoder"}]
)
def test_compare_matches_load_failure_to_cells_of_previous_runs(run_compare, resolved_fields):
    baseline = pd.concat([make_night(0, **resolved_fields), make_night(0, configs=OTHER_MODEL_CONFIGS)])
    failed_runs = [
        pd.concat([make_night(day, **LOAD_FAILURE_COLUMNS), make_night(day, configs=OTHER_MODEL_CONFIGS)])
        for day in (1, 2)
    ]
    assert run_compare(baseline, failed_runs[0]).exit_code == 1
    assert run_compare(pd.concat([baseline, failed_runs[0]]), failed_runs[1]).exit_code == 1
    recovered_run = pd.concat([make_night(3, **resolved_fields), make_night(3, configs=OTHER_MODEL_CONFIGS)])
    assert run_compare(pd.concat([baseline, *failed_runs]), recovered_run).exit_code == 0
    candidate = pd.concat([make_night(1, **resolved_fields), make_night(2, **LOAD_FAILURE_COLUMNS)])
    assert {config.model_name for config in get_regressed_configs(benchmark.compare(baseline, candidate))} == {"m"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_class": "AutoModelForCTC"}, "model_class was AutoModel and is AutoModelForCTC"),
        ({"inputs": 3}, "inputs was 1 and is 3"),
        ({"adapter": True}, "adapter was False and is True"),
        ({"threads": 4}, "threads was 1 and is 4"),
        ({"model_name": "/models/m"}, "model_name was m and is /models/m"),
    ],
)
def test_compare_does_not_pass_when_config_field_changed_between_runs(run_compare, overrides, message):
    def make_run(day, **columns):
        unchanged_rows = make_night(day, configs=OTHER_MODEL_CONFIGS, checkpoint="def")
        return pd.concat([make_night(day, configs=CONFIGS[:1], **columns), unchanged_rows])

    result = run_compare(make_run(0), make_run(1, **overrides))
    assert result.exit_code == 3
    assert message in result.stdout
    assert run_compare(make_run(0), make_run(1, status="failed", **overrides)).exit_code == 1
    assert run_compare(pd.concat([make_run(0), make_run(1, **overrides)]), make_run(2, **overrides)).exit_code == 3


def test_compare_exits_0_when_configs_are_added_and_3_when_they_are_removed(run_compare):
    all_configs = CONFIGS + OTHER_MODEL_CONFIGS
    assert run_compare(make_night(0, configs=CONFIGS[:1]), make_night(1, configs=all_configs)).exit_code == 0
    assert run_compare(make_night(0, configs=all_configs), make_night(1, configs=CONFIGS[:1])).exit_code == 3


@pytest.mark.parametrize("model_path", ["m/", "./m", "m//"])
def test_analysis_treats_equivalent_paths_as_one_model(run_compare, run_command, working_directory, model_path):
    candidate = make_night(1, make_slowdown(CONFIGS[0], 2))
    assert run_compare(make_night(0, model_name=model_path), candidate).exit_code == 1
    rows = [make_row(model_name=model_path), make_row("torch2", 5, model_name="m")]
    path = save_rows(rows, working_directory / "d.csv")
    assert benchmark.recommend(path)[["model_name", "speedup"]].values.tolist() == [["m", 2]]
    assert run_command("report", path, "-m", model_path, "--html", "r.html")[0] == 0
    assert "2.00x" in Path("r.html").read_text()
    assert benchmark.load(path).model_name.tolist() == [model_path, "m"]
