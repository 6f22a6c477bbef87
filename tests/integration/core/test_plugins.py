"""An engine, a metric and a workload, each registered by one module of examples/plugins."""

import json
import statistics
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest

import benchmark
from benchmark import cli
from benchmark.core import plugins
from benchmark.core.columns import Metric
from benchmark.core.options import Options, option
from benchmark.engines.registry import Entry
from benchmark.grid.expand import expand_tasks
from benchmark.grid.options import build_sweep
from benchmark.results.columns import FIXED_HEADER
from tests.support.paths import ROOT
from tests.support.plugins import install_distribution
from tests.support.records import read_events

EXAMPLES_DIRECTORY = ROOT / "examples" / "plugins"


@pytest.fixture(scope="module", autouse=True)
def _install_example_plugins(plugin_directory):
    entry_points = tomllib.loads((EXAMPLES_DIRECTORY / "pyproject.toml").read_text())["project"]["entry-points"]
    modules = {path.stem: path.read_text() for path in EXAMPLES_DIRECTORY.glob("*.py")}
    with install_distribution(plugin_directory, "examples", entry_points, modules):
        yield


def test_engine_plugin_adds_option_and_build_step(run_command, get_tiny_model, onnx_dir):
    flags = ["-m", get_tiny_model("bert"), "-e", "rounded", "torch", "-s", 8, "-t", 2, "-n", 1, "--onnx_dir", onnx_dir]
    exit_code, stdout, _ = run_command(*flags, "--decimals", 7, 2, "-d", "detail.csv")
    for frame in (benchmark.load("csv"), benchmark.load("detail.csv")):
        assert frame[["engine", "engine_options", "status"]].values.tolist() == [
            ["rounded", '{"decimals": 7}', "ok"],
            ["rounded", '{"decimals": 2}', "mismatch"],
            ["torch", "", "ok"],
        ]
    assert exit_code == 1
    assert "rounded fp32 decimals=2" in stdout
    assert len({Path(artifact_path).read_bytes() for artifact_path in frame.artifact[:2]}) == 2
    assert "building" not in run_command(*flags, "--decimals", 7)[2]
    assert "between 0 and 9" in run_command(*flags, "--decimals", 10)[2]
    assert "rounded         cpu       available" in run_command("doctor", "-e", "rounded")[1]


def test_help_lists_plugin_options(working_directory, capsys):
    with pytest.raises(SystemExit):
        cli.main(["--help"])
    assert {"--decimals", "--burst"} <= set(capsys.readouterr().out.split())


def test_plugin_option_works_in_sweep_file_resume_and_plan(run_command, working_directory, get_tiny_model, onnx_dir):
    model_directory = get_tiny_model("bert")
    options = {"models": model_directory, "engines": "rounded", "decimals": 8, "onnx_dir": onnx_dir, "test_times": 2}
    sweep_lines = [f"{name} = {json.dumps(value)}\n" for name, value in options.items()]
    (working_directory / "sweep.toml").write_text("".join(sweep_lines))
    assert run_command("sweep", "sweep.toml", "-s", 8, "--record", "run.jsonl")[0] == 0
    record_path = working_directory / "run.jsonl"
    record_path.write_bytes(record_path.read_bytes().splitlines(keepends=True)[0])
    assert "--decimals cannot change" in run_command("--resume", "run.jsonl", "--decimals", 3)[2]
    assert run_command("--resume", "run.jsonl")[0] == 0
    benchmark.recommend("run.jsonl", plan="plan.yaml")
    [route] = benchmark.load_plan("plan.yaml").routes
    assert route.engine.config.option("decimals") == 8
    assert route.relative_error < 1e-4


def test_metric_plugin_appears_in_csv_recommend_compare_and_report(
    run_benchmark, run_command, working_directory, get_tiny_model
):
    frame = run_benchmark(get_tiny_model("bert"), engines=["onnxruntime", "torch"], detail_csv="detail.csv")
    assert frame.tokens_per_ms.tolist() == pytest.approx((8 / frame.median_latency_ms).tolist())
    raw_frame = pd.read_csv("detail.csv")
    assert tuple(raw_frame)[: len(FIXED_HEADER)] == FIXED_HEADER
    for csv_frame in (raw_frame, benchmark.load("detail.csv")):
        assert csv_frame.tokens_per_ms.tolist() == pytest.approx(frame.tokens_per_ms.tolist(), rel=1e-5)
    assert benchmark.recommend(frame, objective="tokens_per_ms").tokens_per_ms[0] == frame.tokens_per_ms.max()
    candidate = frame.assign(tokens_per_ms=frame.tokens_per_ms / 2, run_id="later")
    assert benchmark.compare(frame, candidate, metric="tokens_per_ms").doubt.str.len().gt(0).all()
    assert run_command("report", "csv", "--html", "page.html")[0] == 0
    assert '"tokens_per_ms"' in (working_directory / "page.html").read_text()


def test_workload_plugin_adds_axis_and_series(run_benchmark, working_directory, get_tiny_model):
    model_directory = get_tiny_model("bert")
    frame = run_benchmark(
        model_directory, engines=["onnxruntime", "torch"], burst=[1, 3], test_times=6, rounds=2, record="run.jsonl"
    )
    assert set(frame.status) == {"ok"}, list(frame.reason)
    assert set(zip(frame.workload, frame.workload_options)) == {("burst", '{"burst": 1}'), ("burst", '{"burst": 3}')}
    rounds = read_events(working_directory / "run.jsonl", "round")
    series_by_round = [event["series"]["first_ms"] for event in rounds if event["config"] == rounds[0]["config"]]
    assert [len(series) for series in series_by_round] == [3, 3]
    assert frame.first_ms[0] == statistics.median(map(statistics.median, series_by_round))
    assert len(benchmark.recommend(frame)) == 2  # Each burst length is ranked separately.
    assert run_benchmark(model_directory)[["workload", "workload_options"]].values.tolist() == [["forward", ""]]


def test_results_load_completely_after_plugins_are_uninstalled(
    run_benchmark, working_directory, get_tiny_model, monkeypatch
):
    frame = run_benchmark(get_tiny_model("bert"), engines="rounded", decimals=[7, 8], burst=2, record="run.jsonl")
    monkeypatch.setattr(plugins, "_find_entry_points", lambda: plugins.metadata.EntryPoints())
    pd.testing.assert_frame_equal(benchmark.load("run.jsonl")[list(frame)], frame)
    assert benchmark.recommend("run.jsonl").engine.tolist() == ["rounded"]
    record_path = working_directory / "run.jsonl"
    record_path.write_bytes(b"".join(record_path.read_bytes().splitlines(keepends=True)[:-1]))
    assert benchmark.load("run.jsonl").first_ms.notna().all()


def test_cell_fails_when_engine_reports_undeclared_fact(run_benchmark, install_fake_engine, get_tiny_model):
    engine = install_fake_engine("InvalidFactsEngine")
    frame = run_benchmark(get_tiny_model("bert"), engines=engine, sequence_lengths=[5, 6, 7, 8, 9])
    assert frame.status.tolist() == ["failed"] * 4 + ["ok"]
    for reason, fact in zip(frame.reason, ("watts", "relative_error", "status", "'large' as size_mb")):
        assert f"fake reports {fact}" in reason
    assert frame.size_mb[4] == 2


@dataclass(frozen=True)
class CredentialOptions(Options):
    api_key: str | None = option("service", str, None, "the API key")
    service_url: str | None = option("service", str, None, "the service URL")


@dataclass(frozen=True)
class ConflictingOptions(Options):
    rounds: int = option("service", int, 1, "conflicts with the built-in --rounds")


SERVICE_ENTRY = Entry("no:Engine", "onnx", options=(CredentialOptions,))
CONFLICTING_ENTRY = Entry("no:Engine", "onnx", options=(ConflictingOptions,))
CONFLICTING_METRIC = Metric("cosine", float, "Conflicts with the built-in column")


def test_secret_in_plugin_option_is_passed_to_engine_but_not_serialized(plugin_directory, monkeypatch):
    entry_points = {"benchmark.engines": {"service": f"{__name__}:SERVICE_ENTRY"}}
    with install_distribution(plugin_directory, "service", entry_points):
        sweep = build_sweep(
            {"models": "m", "engines": "service", "api_key": "CANARY", "service_url": "http://a:CANARY@host"}
        )
        [task] = expand_tasks([sweep])
    assert "CANARY" not in json.dumps([sweep.to_stored_dict(), task.config.to_dict()])
    assert task.config.option("api_key") == "CANARY"
    assert task.config.option("service_url") == "http://a:CANARY@host"
    stored_config = task.config.from_dict(json.loads(json.dumps(task.config.to_dict())))
    monkeypatch.setenv("BENCHMARK_SECRETS", "unrelated")
    with pytest.raises(benchmark.UsageError, match="was not saved"):
        stored_config.option("api_key")
    monkeypatch.setenv("BENCHMARK_SECRETS", "unrelated\napi_key=CANARY")
    assert stored_config.option("api_key") == "CANARY"


@pytest.mark.parametrize(
    ("group", "target", "expected_message"),
    [
        ("engines", "no_such_module:entry", "no_such_module:entry does not load"),
        ("engines", f"{__name__}:CONFLICTING_ENTRY", "--rounds, which already exists"),
        ("metrics", f"{__name__}:CONFLICTING_METRIC", "cosine, which is taken"),
        ("metrics", f"{__name__}:SERVICE_ENTRY", "expected an instance or a subclass of Metric"),
    ],
)
def test_invalid_plugin_exits_2_before_loading_models(run_command, plugin_directory, group, target, expected_message):
    with install_distribution(plugin_directory, "broken", {f"benchmark.{group}": {"broken": target}}):
        exit_code, _, stderr = run_command("-m", "no-model")
    assert exit_code == 2, stderr
    assert expected_message in stderr
