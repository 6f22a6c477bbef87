"""`tune`: stages, dataset split, time budget and resume."""

import json
from pathlib import Path

import pytest
import yaml

import benchmark
from benchmark.core.events import RoundEnded
from benchmark.report.progress import ProgressDisplay
from tests.support.datasets import copy_with_tokenizer, make_texts, run_bundle, run_transformers, write_table

ORT = "onnxruntime"
CLASSIFIER = "AutoModelForSequenceClassification"


def get_tune_directory():
    [tune_directory] = Path("csv").glob("tune_*")
    return tune_directory


def load_stage_frames():
    """Return the results of each stage, by stage name."""
    return {path.stem.rpartition("_")[2]: benchmark.load(path) for path in get_tune_directory().glob("*.jsonl")}


def test_tune_resumes_after_interrupt_and_writes_bundle_that_matches_transformers(
    run_command, get_tiny_model, onnx_dir, working_directory, monkeypatch
):
    model_directory = copy_with_tokenizer(get_tiny_model("bert", CLASSIFIER), working_directory / "classifier")
    texts = make_texts(40)
    data_path = write_table(working_directory / "rows.csv", text=texts)
    flags = f"-m {model_directory} --data {data_path} --onnx_dir {onnx_dir} --bundle out"
    flags += " -e openvino -p fp32 int8 -n 1 -b 4 --rounds 1 --objective size_mb --max_error 1 --min_score 0"

    def raise_in_confirmation_stage(self, event):
        if isinstance(event, RoundEnded) and any(Path("csv").glob("*/*confirmation.jsonl")):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ProgressDisplay, "__call__", raise_in_confirmation_stage)
        exit_code, _, stderr = run_command("tune", *flags.split())
    tune_directory, interrupted_frames = get_tune_directory(), load_stage_frames()
    assert exit_code == 130
    assert f"tune --resume {tune_directory}" in stderr
    assert not Path("out").exists()
    assert run_command("tune", "--resume", tune_directory, "-n", 2)[0] == 2

    exit_code, stdout, _ = run_command("tune", "--resume", tune_directory)
    resumed_frames = load_stage_frames()
    assert exit_code == 0, stdout
    assert "Deploy openvino int8" in stdout
    assert "21 rows that the search did not use" in stdout
    expected_latencies = interrupted_frames["precisions"].median_latency_ms.tolist()
    assert resumed_frames["precisions"].median_latency_ms.tolist() == expected_latencies
    assert set(resumed_frames["precisions"].data_rows) == {15}
    assert set(resumed_frames["confirmation"].data_rows) == {21}
    assert json.loads(Path("out/bundle.json").read_bytes())["evidence"]["chosen"]["data_rows"] == 21
    expected = run_transformers(model_directory, CLASSIFIER, texts[:1])[0].logits.softmax(-1).max().item()
    assert run_bundle(working_directory / "out", texts[0])[0]["probability"] == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_tune_with_p99_limit_resumes_and_bundles_confirmed_rate(
    get_tiny_model, onnx_dir, working_directory, monkeypatch, capsys
):
    model_directory = copy_with_tokenizer(get_tiny_model("bert", CLASSIFIER), working_directory / "classifier")
    options = {"models": model_directory, "data": write_table(working_directory / "rows.csv", text=make_texts(120))}
    options |= {"engines": ORT, "precision": "fp32", "num_threads": 1, "instances": 1, "test_times": 300}

    def raise_in_confirmation_stage(self, event):
        if any(Path("csv").glob("*/*confirmation.jsonl")):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ProgressDisplay, "__call__", raise_in_confirmation_stage)
        with pytest.raises(KeyboardInterrupt):
            benchmark.tune(max_p99_ms=2000, budget=10_000, bundle="out", onnx_dir=onnx_dir, **options)
    frame = benchmark.tune(resume=get_tune_directory(), budget=1)
    [chosen] = frame[frame.chosen].itertuples()
    assert chosen.status == "ok"
    assert "no time to compare" not in capsys.readouterr().err
    assert chosen.test_times == 300
    assert chosen.max_request_rate == chosen.request_rate
    assert set(load_stage_frames()["batching"].batching) == {"arrival", "packed"}
    load_evidence = json.loads(Path("out/bundle.json").read_bytes())["evidence"]["load"]
    assert load_evidence["max_request_rate"] == chosen.request_rate

    benchmark.recommend(frame[frame.chosen], max_p99_ms=2000, plan="plan.yaml")
    [choice] = yaml.safe_load(Path("plan.yaml").read_text())["choices"]
    assert choice["whole"]["evidence"]["max_request_rate"] == chosen.request_rate
    assert callable(benchmark.load_plan("plan.yaml"))


def test_tune_skips_to_confirmation_when_budget_is_exhausted(working_directory, get_tiny_model, onnx_dir, capsys):
    options = {"engines": ORT, "precision": "fp32", "num_threads": 1, "instances": 1, "test_times": 2}
    options |= {"sequence_lengths": 8, "onnx_dir": onnx_dir}
    frame = benchmark.tune(models=get_tiny_model("bert"), budget=0.01, objective="throughput", **options)
    assert sorted(load_stage_frames()) == ["confirmation", "precisions"]
    assert "--budget leaves no time to compare threads" in capsys.readouterr().err
    assert frame.engine.tolist() == [ORT, "torch"]
    assert frame.verdict[frame.chosen].tolist() == ["chosen"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "name it with -m"),
        ("-m a -b 1 4", "unless the --objective is throughput"),
        ("-m a -b 0", "cannot be 0"),
        ("-m a --budget 0", "above 0"),
        ("-m a --data absent.csv", "cannot read"),
        ("-m a --max_p99_ms 100", "--max_p99_ms needs --data"),
        ("-m a --max_p99_ms 100 --data d.csv --batching sorted", "cannot take --batching sorted"),
        ("-m a --max_p99_ms 100 --data d.csv -t 100", "a p99 needs 300"),
        ("-m a --max_batch_tokens 64", "needs --max_p99_ms"),
        ("-m a --bundle .", "current directory"),
        ("-m a --random_weights", "unrecognized"),
        ("--resume .", "is not a tune directory"),
    ],
)
def test_tune_exits_2_without_writing_files_on_usage_error(run_command, working_directory, flags, message):
    exit_code, _, stderr = run_command("tune", *flags.split())
    assert exit_code == 2, stderr
    assert message in stderr
    assert list(working_directory.iterdir()) == []
