"""Arguments and output of the `compare` command."""

import html
import re
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

import benchmark
from tests.support.comparison import get_regressed_configs, make_scored_row, save_history
from tests.support.factories import save_rows
from tests.support.history_factory import CONFIGS, add_control, make_night, make_slowdown


def test_compare_uses_previous_runs_as_baseline_when_directory_is_repeated(run_command, working_directory):
    save_history(make_night(0), working_directory / "b.csv")
    exit_code, stdout, _ = run_command("compare", working_directory, working_directory)
    assert exit_code == 0
    assert "compared with itself" in stdout
    assert "No regression" not in stdout
    save_history(make_night(1, make_slowdown(CONFIGS[3], 1.3), configs=CONFIGS[1:]), working_directory / "a.csv")
    for candidate_path in (working_directory, working_directory / "a.csv"):
        exit_code, stdout, _ = run_command("compare", working_directory, candidate_path)
        assert exit_code == 1
        assert re.search(r"m torch fp32 threads=2 at 1x4, .*: \d\d% slower across its shapes", stdout)
        assert "vanished" in stdout
        assert "Regression in 1 Config, against 1 baseline run" in stdout


@pytest.mark.parametrize("model_name", ["<b>x</b>|*y*_z_ [a](b) `c` &amp; \\ ~~d~~", "# 1. x", "- x", "1. x"])
def test_compare_escapes_model_name_in_markdown(run_command, working_directory, model_name):
    baseline_path = save_history(make_night(0, model_name=model_name), working_directory / "old.csv")
    candidate_path = save_history(make_night(1, lambda *_: 2, model_name=model_name), working_directory / "new.csv")
    exit_code, stdout, _ = run_command("compare", baseline_path, "--format", "markdown", candidate_path)
    rendered_html = MarkdownIt().enable(["table", "strikethrough"]).render(stdout)
    assert exit_code == 1
    assert f">{html.escape(model_name)} torch fp32 threads=2</td>" in rendered_html
    assert f"<li>{html.escape(model_name)} torch fp32 threads=2 at" in rendered_html


@pytest.mark.parametrize("arguments", [["--help"], ["a"], ["a", "b"], [".", ".", "--nights", "0"]])
def test_compare_does_not_import_pandas_for_help_or_usage_error(arguments):
    process = subprocess.run(
        [sys.executable, "-Ximporttime", "-m", "benchmark", "compare", *arguments], capture_output=True
    )
    assert process.returncode == (0 if arguments == ["--help"] else 2)
    assert b"pandas" not in process.stderr


def test_compare_ignores_control_when_it_changed_or_baseline_has_none(run_command):
    candidate = add_control(make_night(1, make_slowdown(CONFIGS[0], 1.3)), host=3, follows=0, name="numpy 3")
    for baseline in (add_control(make_night(0)), make_night(0)):
        assert get_regressed_configs(benchmark.compare(baseline, candidate)) == {CONFIGS[0]}
    make_night(0).to_csv("old.csv", index=False)
    candidate.to_csv("new.csv", index=False)
    _, stdout, _ = run_command("compare", "old.csv", "new.csv")
    assert "no control in common" in stdout


def test_compare_ranks_cells_by_deterministic_metric_with_one_baseline_run(run_command):
    baseline, candidate = make_night(0, peak_memory_mb=500.0), make_night(1, peak_memory_mb=520.0)
    assert not benchmark.compare(baseline, candidate, metric="peak_memory_mb").regression.any()
    candidate.loc[[7, 20, 3], "peak_memory_mb"] = 700, 900, 300
    comparison = benchmark.compare(baseline, candidate, metric="peak_memory_mb")
    assert comparison.new_value.tolist() == [900, 700, *[520] * 21, 300]
    assert comparison.metric_verdict.tolist() == ["worse", "worse", *["same"] * 21, "better"]
    assert comparison.reason[0] == "peak_memory_mb went from 500 MB to 900 MB"
    baseline.to_csv("old.csv", index=False)
    candidate.to_csv("new.csv", index=False)
    assert run_command("compare", "old.csv", "new.csv")[0] == 0
    for output_format in ("table", "markdown", "json"):
        flags = ["--metric", "peak_memory_mb", "--format", output_format]
        exit_code, stdout, _ = run_command("compare", "old.csv", "new.csv", *flags)
        assert exit_code == 1
        assert "worse" in stdout


def test_compare_does_not_pass_when_score_drops_or_dataset_differs(run_command, working_directory):
    baseline_path = save_rows([make_scored_row(data_id="a")], working_directory / "before.csv")
    lower_score_row = make_scored_row(score_kept=0.97, data_id="a", run_id="run2")
    lower_score_path = save_rows([lower_score_row], working_directory / "worse.csv")
    exit_code, stdout, _ = run_command("compare", baseline_path, lower_score_path)
    assert exit_code == 1
    assert "fell from 1.000 to 0.970" in stdout
    other_dataset_path = save_rows([make_scored_row(data_id="b", run_id="run2")], working_directory / "other.csv")
    assert run_command("compare", baseline_path, other_dataset_path)[0] == 2


def test_compare_reports_change_of_task_metric(run_command, working_directory):
    baseline_path = save_rows([make_scored_row(task_metric="spearman")], working_directory / "baseline.csv")
    new_path = save_rows([make_scored_row(task_metric="ndcg_at_10", run_id="run2")], working_directory / "new.csv")
    assert "task_metric: spearman -> ndcg_at_10" in run_command("compare", baseline_path, new_path)[1]
