"""The flags, usage errors and model names of the run command."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import benchmark
from benchmark.core.options import get_option_fields
from benchmark.engines.onnxruntime.graph_entry import REJECTED_FLAGS
from benchmark.grid.options import get_option_groups
from benchmark.results.record import read_refusal
from exporters.models import checkpoint
from tests.support.records import convert_to_format_1


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("-b -1", "--batch_sizes"),
        ("-t 0", "--test_times"),
        ("-s 0", "--sequence_lengths"),
        ("-s 99999999", "--sequence_lengths"),
        ("-n 100000", "--num_threads"),
        ("-i 4", "--input_counts"),
        ("-b x", "invalid int"),
        ("--tolerance nan", "--tolerance"),
        ("-p fp61", "did you mean fp16"),
        ("-e onnxrutnime", "did you mean onnxruntime"),
        ("--provider cdua", "did you mean cuda"),
        ("--modles x", "did you mean --models"),
        ("compair a b", "did you mean compare"),
        ("-d existing_file/out.csv", "cannot write"),
        ("-d .", "cannot write"),
        ("--onnx_dir existing_file/cache", "cannot write"),
        ("-d same.csv -r same.csv", "different files"),
        ("-d existing_file", "not a results CSV"),
        ("--record existing_file", "exists"),
        ("--model_class Bert", "AutoModel"),
        ("-e torch --disable_gelu", "by_script"),
        ("-o by_ort --disable_attention", "by_script"),
        ("-o no_opt --use_multi_head_attention", "by_script"),
        ("-m . --revision v2", ". is a directory"),
        ("-m ./absent --revision v2 --dry_run", "absent is a directory"),
        ("--output_dir s3://bucket/results", "not a URL"),
        ("--use_mask_index --no_attention_mask", "together"),
        ("-t 2 --rounds 3", "cannot be split"),
        ("-g --provider cpu", "omit -g"),
        *((f"--{name}", reason) for name, reason in REJECTED_FLAGS.items()),
    ],
)
def test_usage_error_exits_2_with_one_line(run_command, working_directory, flags, expected_message):
    (working_directory / "existing_file").write_text("a file")
    exit_code, stdout, stderr = run_command(*flags.split())
    assert exit_code == 2
    assert stdout == ""
    assert stderr.count("\n") == 1
    assert expected_message in stderr
    assert (working_directory / "existing_file").read_text() == "a file"
    assert not list(working_directory.glob("**/benchmark_*.csv"))
    assert all(map(read_refusal, working_directory.glob("**/*.jsonl")))


def test_help_lists_every_option_without_importing_numerical_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "benchmark", "-h"]
    result = subprocess.run(command, capture_output=True, text=True)
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert not imported_modules & {"numpy", "pandas", "torch", "onnxruntime", "scipy"}
    for group in get_option_groups():
        for field in get_option_fields(group):
            assert f"--{field.name}" in result.stdout


def test_tune_help_imports_no_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "benchmark", "tune", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--budget" in result.stdout
    assert "numpy" not in result.stderr


def test_dry_run_uses_upstream_defaults_and_accepts_o_without_value(run_command):
    exit_code, stdout, _ = run_command("-g", "-o", "-p", "fp16", "-n", 2, "--dry_run")
    assert exit_code == 0
    assert stdout.splitlines() == [
        f"{model} onnxruntime cuda fp16 threads=2 cuda_graph 1x{length}"
        for model in ("bert-base-cased", "roberta-base", "gpt2")
        for length in (4, 8, 16, 32, 64, 128, 256)
    ]


def test_equivalent_directory_paths_normalize_to_one_model_name(run_benchmark, get_tiny_model, run_command):
    shutil.copytree(get_tiny_model("bert"), "dir")
    assert run_benchmark(["./dir", "dir/", "dir", ".//dir/."], record="run.jsonl").model_name.tolist() == ["dir"]
    assert run_command("--resume", "run.jsonl", "-m", "dir/")[0] == 0
    assert "--models cannot change" in run_command("--resume", "run.jsonl", "-m", "other")[2]
    assert benchmark.load("run.jsonl")[["model_name", "status"]].values.tolist() == [["dir", "ok"]]


def test_missing_model_directory_is_not_downloaded_from_hub(run_benchmark, get_tiny_model, run_command, monkeypatch):
    monkeypatch.setattr(checkpoint, "_download_model", pytest.fail)
    [row] = run_benchmark("./gpt2", record="run.jsonl").itertuples()
    assert row.model_name == "gpt2"
    assert row.status == "failed"
    assert row.reason == "there is no directory ./gpt2"
    assert run_command("--resume", "run.jsonl")[0] == 1

    shutil.copytree(get_tiny_model("bert"), "dir")
    benchmark.recommend(run_benchmark("./dir", engines="torch"), plan="plan.yaml")
    shutil.rmtree("dir")
    with pytest.raises(benchmark.UsageError, match="there is no directory"):
        benchmark.load_plan("plan.yaml")


def test_resume_of_format_1_record_preserves_unnormalized_model_name(run_benchmark, get_tiny_model, run_command):
    shutil.copytree(get_tiny_model("bert"), "dir")
    run_benchmark("dir", record="run.jsonl", detail_csv="detail.csv")
    convert_to_format_1(Path("run.jsonl"), model_name="./dir/")
    assert run_command("--resume", "run.jsonl", "-m", "./dir/")[0] == 0
    assert benchmark.load("run.jsonl")[["model_name", "status", "rounds"]].values.tolist() == [["./dir/", "ok", 1]]
    assert pd.read_csv("detail.csv").model_name.tolist() == ["./dir/"]


@pytest.mark.parametrize("package", ["benchmark", "exporters"])
def test_package_import_disables_telemetry_before_libraries_load(package):
    script = f"""
import os, sys, {package}
assert not {{"onnxruntime", "huggingface_hub"}} & set(sys.modules)
from huggingface_hub import constants
print(constants.HF_HUB_DISABLE_TELEMETRY, os.environ["ORT_DISABLE_TELEMETRY"])
"""
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "True 1\n"


def test_package_import_disables_telemetry_of_libraries_that_are_already_loaded():
    script = """
import onnxruntime
from huggingface_hub import constants
onnxruntime.disable_telemetry_events = lambda: print("disabled")
constants.HF_HUB_DISABLE_TELEMETRY = False
import benchmark
print(constants.HF_HUB_DISABLE_TELEMETRY)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["disabled", "True"]


def test_telemetry_is_disabled_in_workers(workers):
    with workers.open_worker(("onnxruntime",), 60) as worker:
        assert worker.call_function(os.getenv, "ORT_DISABLE_TELEMETRY") == "1"
        assert worker.call_function(os.getenv, "HF_HUB_DISABLE_TELEMETRY") == "1"
