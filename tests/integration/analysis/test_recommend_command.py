"""The `recommend` command, on synthetic rows."""

import pytest
import yaml

import benchmark
from benchmark.deploy.plan.reader import read_plan, select_choices
from tests.support.factories import make_row, make_row_grid, save_rows


def test_recommend_command_matches_api_and_writes_evidence_to_plan(run_command, working_directory):
    results_path = save_rows(make_row_grid(["a[b]", "c"]), working_directory / "detail.csv")
    exit_code, stdout, _ = run_command("recommend", results_path, "--max_error", 0.02, "--plan", "plan.yaml")
    frame = benchmark.recommend(benchmark.load(results_path), max_error=0.02)
    assert exit_code == 0
    assert set(frame["config"]) == {"torch2 bf16 threads=2"}
    assert len(frame) == 8
    assert stdout.count("torch2 bf16 threads=2") == 8
    assert "a[b]" in stdout
    entry = yaml.safe_load((working_directory / "plan.yaml").read_text())["choices"][0]
    assert entry["whole"]["evidence"]["median_latency_ms"] == pytest.approx(frame["median_latency_ms"][0], rel=1e-4)
    assert entry["target"]["versions"] == {"torch": "2.13.0"}

    plan = read_plan(working_directory / "plan.yaml")
    assert len(select_choices(plan, None, {"model_name": "c", "batch_size": 4})) == 2
    for filters, message in [({}, "pass model_name="), ({"model_name": "d"}, "no choice"), ({"size": 1}, "no option")]:
        with pytest.raises(benchmark.UsageError, match=message):
            select_choices(plan, None, filters)


def test_recommend_exits_1_without_plan_when_no_row_is_eligible(run_command, working_directory):
    results_path = save_rows([make_row(random_weights=True)], working_directory / "d.csv")
    exit_code, stdout, _ = run_command("recommend", results_path, "--plan", "plan.yaml")
    assert exit_code == 1
    assert "random weights" in stdout
    assert not (working_directory / "plan.yaml").exists()


@pytest.mark.parametrize(
    "flags", [["--max_error", "-1"], ["--max_error", "nan"], ["--onnx_dir", "x"], ["--plan", "d.csv"], ["--plan", "."]]
)
def test_recommend_exits_2_without_modifying_results_on_usage_error(run_command, working_directory, flags):
    results_path = save_rows([make_row()], working_directory / "d.csv")
    original_content = results_path.read_bytes()
    exit_code, _, stderr = run_command("recommend", "d.csv", *flags)
    assert exit_code == 2
    assert stderr.count("\n") == 1
    assert results_path.read_bytes() == original_content


def test_recommend_validates_objective_and_applies_limits_to_it(run_command, working_directory):
    rows = [
        make_row(size_mb=400.0),
        make_row("onnxruntime", 20, precision="int8", size_mb=100.0),
        make_row("onnxruntime", precision="int4", size_mb=50.0, relative_error=0.3),
        make_row("torch2", size_mb=10.0, status="mismatch"),
    ]
    results_path = save_rows(rows, working_directory / "d.csv")
    exit_code, stdout, _ = run_command("recommend", results_path, "--objective", "SIZE_MB", "--plan", "plan.yaml")
    assert exit_code == 0
    assert "the lowest size_mb within the limits, 100 MB; torch fp32 threads=1 has 400 MB" in stdout
    plan = yaml.safe_load((working_directory / "plan.yaml").read_text())
    assert plan["choices"][0]["whole"]["config"]["precision"] == "int8"
    assert run_command("recommend", results_path, "--objective", "load_s")[0] == 1
    for invalid_objective, message in (
        ("size", "did you mean size_mb"),
        ("rounds", "lower or higher"),
        ("host", "lower or higher"),
    ):
        exit_code, _, stderr = run_command("recommend", results_path, "--objective", invalid_objective)
        assert exit_code == 2
        assert message in stderr
