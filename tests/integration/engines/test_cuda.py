"""End-to-end commands on ONNX Runtime's real CUDA provider, over the libraries of tests/support/fake_cuda.

The fake kernels are no-ops, so every row has status `mismatch`. tests/gpu checks output values on a real GPU.
"""

import contextlib
import json
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx
import pandas as pd
import pytest
import yaml

import benchmark
from benchmark.engines.onnxruntime.providers import CUDA
from benchmark.execution import runner
from exporters.onnx import casting
from exporters.onnx.serialization import OPSET
from tests.support import fake_cuda, tiny_models
from tests.support.datasets import copy_with_tokenizer, make_texts, write_table
from tests.support.fake_cuda import build, call_log

pytestmark = pytest.mark.skipif(not build.get_provider_path().is_file(), reason="needs onnxruntime-gpu on Linux")

FUSED_ATTENTION_KERNELS = {"FLASH_ATTENTION", "EFFICIENT_ATTENTION"}
GEMM_PRECISIONS = {"fp32": {"fp32"}, "fp16": {"fp16"}, "bf16": {"bf16"}, "int4": {"fp16"}}
"""The expected precisions of the cuBLAS calls, by row precision."""
GPU_NAMES = "Fake H100 (driver 580.0)", "Fake H200 (driver 580.0)"
DISABLING_FLAGS = "--disable_cuda_graph", "--disable_ort_io_binding"
BUNDLING_SCRIPT = """
import sys
import benchmark
from benchmark.core.config import TOLERANCES

model_directory, onnx_dir, precision = sys.argv[1:]
TOLERANCES[precision] = 100  # The fake kernels compute nothing.
options = {"precision": precision, "sequence_lengths": 13, "test_times": 1, "onnx_dir": onnx_dir}
benchmark.recommend(benchmark.run(models=model_directory, use_gpu=True, **options), max_error=100, bundle="out")
"""


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str
    processes: list[call_log.ProcessLog]
    directory: Path

    @property
    def frame(self):
        return benchmark.load(self.directory / "csv")

    def match_rows_to_workers(self):
        """Return (row, log of the worker that measured it) pairs. Requires a run with one round and one shape."""
        frame = self.frame
        assert set(frame.status) == {"mismatch"}, list(frame.reason)
        kernel_processes = [process for process in self.processes if process.filter_calls("kernel")]
        return zip(frame.itertuples(), kernel_processes[-len(frame) :], strict=True)


@pytest.fixture
def run_python(tmp_path):
    """Run Python on the fake CUDA libraries, and fail if they log a FAULT."""

    def run_process(*arguments, cudnn=True, capability=90, **variables):
        log_path = tmp_path / "calls.log"
        environment = fake_cuda.get_environment(log_path, cudnn, capability) | variables
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert "FAULT" not in log_path.read_text()
        process_logs = call_log.read_call_log(log_path)
        return CommandResult(process.returncode, process.stdout, process.stderr, process_logs, tmp_path)

    return run_process


@pytest.fixture(scope="module")
def _build_bert_artifacts(get_tiny_model, onnx_dir, workers, tmp_path_factory):
    """Cache the exports and references on the shared workers, so that no command has to import torch to build one."""
    options = {"precision": ["fp32", "fp16"], "input_counts": [1, 2, 3], "sequence_lengths": [8, 16, 37]}
    options |= {"optimizer_info": "no_opt", "test_times": 1, "num_threads": 1, "onnx_dir": onnx_dir}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("build"))
        patch.setattr(runner, "WorkerManager", lambda verbose: contextlib.nullcontext(workers))
        benchmark.run(models=get_tiny_model("bert", **tiny_models.WIDE["bert"]), **options)


@pytest.fixture
def run_on_gpu(run_python, get_tiny_model, onnx_dir, _build_bert_artifacts):
    """Run the CLI with `-g` on a model whose hidden size is large enough for every kernel."""

    def run_cli(architecture, flags, **options):
        model_directory = get_tiny_model(architecture, **tiny_models.WIDE.get(architecture, {}))
        common_flags = ["-g", "-m", model_directory, "--onnx_dir", onnx_dir, "-t", 1]
        return run_python("-m", "benchmark", *common_flags, *flags.split(), **options)

    return run_cli


def count_operators(artifact):
    return Counter(node.op_type for node in onnx.load(artifact, load_external_data=False).graph.node)


@pytest.mark.parametrize(
    ("model_name", "lengths"),
    [("", [8, 37]), *(pytest.param("bert-base-cased", lengths, marks=pytest.mark.slow) for lengths in ([4, 128], []))],
)
@pytest.mark.usefixtures("_build_bert_artifacts")
def test_headline_command_captures_and_replays_one_graph_per_length(
    run_python, get_tiny_model, onnx_dir, model_name, lengths
):
    """Without `model_name`, it runs a tiny BERT."""
    model_name = model_name or get_tiny_model("bert", **tiny_models.WIDE["bert"])
    length_flags = ["-s", *lengths] if lengths else []
    flags = ["-g", "-o", "-p", "fp16", "-m", model_name, "--rounds", 1, "--onnx_dir", onnx_dir, *length_flags]
    result = run_python("-m", "benchmark", *flags)
    frame = result.frame
    assert list(frame.sequence_length) == (lengths or [4, 8, 16, 32, 64, 128, 256])
    assert set(frame.status) == {"mismatch"}, list(frame.reason)
    assert result.exit_code == 1
    assert frame.cuda_graph_used.all()
    assert set(frame.attention_kernel) <= FUSED_ATTENTION_KERNELS
    assert set(frame.providers) == {CUDA}
    assert set(frame.provider_share) == {1}
    assert count_operators(frame.artifact[0])["Transpose"] == 0
    [worker] = [process for process in result.processes if process.captures]
    assert len(worker.captures) == len(frame)
    assert max(map(len, worker.captures)) <= 115
    assert worker.precisions == {"fp16"}
    assert len(worker.filter_calls("graphlaunch")) > frame.test_times.sum()


@pytest.mark.parametrize(
    ("architecture", "input_counts", "flag"),
    [
        ("bert", "1 2 3", ""),
        *(("bert", "2", flag) for flag in DISABLING_FLAGS),
        *(pytest.param("bert", "1 3", flag, marks=pytest.mark.slow) for flag in DISABLING_FLAGS),
        *(
            pytest.param(name, "1 2", flag, marks=pytest.mark.slow)
            for name in ("gpt2", "bart")
            for flag in ("", *DISABLING_FLAGS)
        ),
    ],
)
def test_every_precision_and_input_count_uses_its_fast_path(run_on_gpu, architecture, input_counts, flag):
    """Length 37 is not a multiple of 8, the alignment that a fused kernel requires of a masked batch."""
    result = run_on_gpu(architecture, f"-p fp32 fp16 bf16 int4 -i {input_counts} -s 37 {flag}")
    expects_cuda_graph = not flag
    assert len(result.frame) == 4 * len(input_counts.split())
    for row, worker in result.match_rows_to_workers():
        case = row.precision, row.inputs
        assert row.providers.startswith(CUDA)
        assert "ran on the CPU" not in row.note
        assert row.cuda_graph_used == expects_cuda_graph
        assert len(worker.captures) == int(expects_cuda_graph)
        assert bool(worker.filter_calls("graphlaunch")) == expects_cuda_graph
        if expects_cuda_graph:
            assert row.provider_share == 1
        assert ("copies" in row.note) == (flag == "--disable_ort_io_binding")
        assert worker.precisions == GEMM_PRECISIONS[row.precision], case
        assert count_operators(row.artifact)["Transpose"] == 0
        kernels = set(row.attention_kernel.split())
        if row.precision == "fp32":
            assert kernels == {"MATH"}, case
        else:
            assert kernels <= FUSED_ATTENTION_KERNELS, case
        assert worker.has_kernel_launch("Softmax") == ("MATH" in kernels), case
        assert worker.has_kernel_launch("attention_kernel_batched") == ("EFFICIENT_ATTENTION" in kernels), case
        assert worker.has_kernel_launch("flash_fwd") == ("FLASH_ATTENTION" in kernels), case


@pytest.mark.parametrize(("model_class", "extra_nodes"), [("AutoModel", 3), ("AutoModelForTokenClassification", 2)])
@pytest.mark.slow
def test_mask_adds_few_graph_nodes_when_length_is_multiple_of_8(run_on_gpu, model_class, extra_nodes):
    """Two kernels compute the attention bias. A model without a head also copies its output."""
    result = run_on_gpu("bert", f"-p fp16 -i 1 2 -s 16 --model_class {model_class}")
    [(_, unmasked_worker), (_, masked_worker)] = result.match_rows_to_workers()
    assert len(masked_worker.captures[0]) == len(unmasked_worker.captures[0]) + extra_nodes


@pytest.mark.parametrize("architecture", ["llama", "t5"])
@pytest.mark.slow
def test_rotary_and_relative_attention_are_fused_and_captured(run_on_gpu, architecture):
    for row, worker in run_on_gpu(architecture, "-p fp16 bf16 -i 2 -s 13").match_rows_to_workers():
        assert row.cuda_graph_used
        assert row.provider_share == 1
        assert row.attention_kernel == "EFFICIENT_ATTENTION"
        assert worker.precisions == {row.precision}


def test_masked_batch_uses_fused_kernel_on_compute_capability_75(run_on_gpu):
    [(row, _)] = run_on_gpu("bert", "-p fp16 -i 3 -s 37", capability=75).match_rows_to_workers()
    assert row.attention_kernel == "EFFICIENT_ATTENTION"


def test_gemm_precision_matches_row_for_every_optimizer(run_on_gpu):
    for row, worker in run_on_gpu("bert", "-o by_ort no_opt -p fp16 bf16 int4 -i 2 -s 37").match_rows_to_workers():
        assert row.cuda_graph_used
        assert row.provider_share == 1
        assert worker.precisions == GEMM_PRECISIONS[row.precision], row.optimizer


@pytest.mark.parametrize("flag", ["", pytest.param("--disable_cuda_graph", marks=pytest.mark.slow)])
def test_int4_weights_are_not_dequantized_for_short_inputs(run_on_gpu, flag):
    [(_, worker)] = run_on_gpu("bert", f"-p int4 -s 8 {flag}").match_rows_to_workers()
    assert worker.has_kernel_launch("GemmFpAIntB")
    assert not worker.has_kernel_launch("Dequantize")


def test_bf16_graph_casts_only_outputs_to_fp32(run_on_gpu):
    for row, _ in run_on_gpu("bert", "-o by_script no_opt -p bf16 -i 2 -s 8").match_rows_to_workers():
        graph = onnx.load(row.artifact, load_external_data=False).graph
        casts = [node for node in graph.node if node.op_type == "Cast"]
        fp32_cast_outputs = {node.output[0] for node in casts if node.attribute[0].i == onnx.TensorProto.FLOAT}
        assert fp32_cast_outputs == {output.name for output in graph.output}


LIST_BF16_OPERATORS_SCRIPT = """
import json
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def
kernels = [kernel for kernel in get_all_opkernel_def() if kernel.provider == "CUDAExecutionProvider"]
kernels = [kernel for kernel in kernels if kernel.domain or kernel.version_range[0] <= 21 <= kernel.version_range[1]]
kernels = [kernel for kernel in kernels if "tensor(bfloat16)" in sum(kernel.type_constraints.values(), [])]
print(json.dumps([kernel.op_name for kernel in kernels]))
"""


def test_cuda_bf16_ops_match_provider_kernel_registry(run_python):
    library_directory = build.build_libraries()
    search_path = f"{library_directory}:{library_directory / 'cudnn'}:{library_directory / 'tensorrt'}"
    bf16_operators = set(json.loads(run_python("-c", LIST_BF16_OPERATORS_SCRIPT, LD_LIBRARY_PATH=search_path).stdout))
    assert bf16_operators >= casting.CUDA_BF16_OPS
    standard_operators = {name for name in bf16_operators if onnx.defs.has(name, OPSET)}
    never_exported = {"Dropout", "DynamicSlice", "RandomNormalLike", "RandomUniformLike", "ReverseSequence", "Mod"}
    container_operators = {"If", "Loop", "Scan", "SequenceAt", "SequenceConstruct"}
    assert standard_operators - casting.CUDA_BF16_OPS - casting.FP32_ONLY_OPS <= never_exported | container_operators


@pytest.mark.parametrize(
    ("flags", "variables", "gpu_index"),
    [pytest.param("", {}, 0, marks=pytest.mark.slow), ("--device_id 1", {}, 1), ("", {"CUDA_VISIBLE_DEVICES": "1"}, 1)],
)
def test_row_reports_selected_gpu(run_on_gpu, flags, variables, gpu_index):
    [(row, worker)] = run_on_gpu("bert", f"-p fp16 -s 8 {flags}", **variables).match_rows_to_workers()
    assert {call[2] for call in worker.filter_calls("malloc")} == {f"gpu={gpu_index}"}
    assert row.gpu == GPU_NAMES[gpu_index]
    assert row.host_gpus == ", ".join(GPU_NAMES)
    assert row.peak_gpu_memory_mb > row.size_mb


@pytest.mark.slow
def test_cpu_row_reports_no_gpu(run_python, get_tiny_model, onnx_dir):
    flags = ["--provider", "cpu", "cuda", "-s", 8, "-t", 1, "--onnx_dir", onnx_dir]
    frame = run_python("-m", "benchmark", "-m", get_tiny_model("bert"), *flags).frame
    assert frame.status.tolist() == ["ok", "mismatch"]
    assert frame.gpu.tolist() == ["", GPU_NAMES[0]]
    assert len(benchmark.recommend(frame)) == 1  # Both rows are still candidates for one recommendation.


MEASURE_GPU_USAGE_SCRIPT = """
import ctypes
from benchmark.measure.gpu import GpuUsageTracker
tracker = GpuUsageTracker()
ctypes.CDLL("libcudart.so.13").cudaMalloc(ctypes.byref(ctypes.c_void_p()), 2_000_000)
print(tracker.measure_external_utilization(1), tracker.measure_memory_mb())
"""


@pytest.mark.parametrize(("external_load", "expected"), [("", 0), ("0,0", 0), ("0,60", 0.6), ("1,60", 0)])
def test_external_utilization_counts_only_active_processes_on_same_gpu(run_python, external_load, expected):
    result = run_python("-c", MEASURE_GPU_USAGE_SCRIPT, FAKE_CUDA_EXTERNAL_LOAD=external_load)
    utilization, memory_mb = result.stdout.split()
    assert utilization == str(float(expected))
    assert memory_mb == "2.0"


def test_cell_is_disturbed_when_gpu_is_shared(run_on_gpu):
    result = run_on_gpu("bert", "-p fp16 -s 8 --tolerance 1000", FAKE_CUDA_EXTERNAL_LOAD="0,60", PYTHONPATH="")
    assert result.exit_code == 3
    assert result.frame.status[0] == "disturbed"
    assert result.frame.contention[0] >= 0.6


def test_workers_and_control_are_interleaved_on_gpu(run_on_gpu):
    frame = run_on_gpu("bert", "-p fp16 bf16 -s 8 --tolerance 1000").frame
    assert frame.control.tolist() == ["cuda", "cuda"]
    assert {bursts.split()[0] for bursts in frame.bursts_ms} == {"#1"}
    assert (frame.peak_gpu_memory_mb > 0).all()


def test_cell_is_timed_when_control_cannot_create_context(run_on_gpu):
    result = run_on_gpu("bert", "-p fp16 -s 8 --tolerance 1000", FAKE_CUDA_NO_CONTEXT="1")
    assert result.exit_code == 0
    assert result.frame.control[0] == ""
    assert "the control does not run on cuda" in result.stderr


def test_exclusive_process_gpu_runs_one_worker_at_a_time(run_on_gpu, tmp_path):
    """The fake runtime logs a FAULT, which the fixture rejects, if two processes use the GPU at once."""
    flags = "-p fp16 bf16 -s 8 16 -n 1 --instances 1 2 --tolerance 1000"
    result = run_on_gpu("bert", flags, FAKE_CUDA_EXCLUSIVE=str(tmp_path / "gpu.lock"))
    single_instance_rows, multi_instance_rows = (result.frame.query(f"instances == {count}") for count in (1, 2))
    assert result.exit_code == 0
    assert list(single_instance_rows.status) == ["ok"] * 4
    assert set(single_instance_rows.control) == {""}
    assert set(multi_instance_rows.status) == {"skipped"}
    assert multi_instance_rows.reason.str.contains("EXCLUSIVE_PROCESS").all()


def test_doctor_lists_gpus_and_probes_providers(run_python):
    report = run_python("-m", "benchmark", "doctor", "-e", "onnxruntime").stdout
    assert ", ".join(GPU_NAMES) in report
    assert "throttled (temperature)" in report
    assert "cuda      available" in report
    assert "libnvinfer.so.10 was not found" in report


def test_missing_cudnn_is_reported_before_model_loading(run_python):
    if any(build.NVIDIA_DIRECTORY.glob("cudnn/lib/libcudnn.so*")):
        pytest.skip("ONNX Runtime would load the cuDNN that pip installed")
    report = run_python("-m", "benchmark", "doctor", "-e", "onnxruntime", cudnn=False).stdout
    assert "cuda      unavailable  CUDAExecutionProvider did not start: cuDNN 9 was not found" in report
    result = run_python("-m", "benchmark", "-g", "-m", "./no-model", cudnn=False)
    assert result.exit_code == 2
    assert len(result.stderr.splitlines()) == 1
    assert "cuDNN 9 was not found" in result.stderr


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ("--device_id 2", {}, "did not start"),
        ("", {"CUDA_VISIBLE_DEVICES": ""}, "did not start"),
        ("--provider_options cudnn_conv_algo=DEFAULT", {}, "rejected --provider_options"),
    ],
)
def test_missing_gpu_or_unknown_provider_option_exits_2(run_python, flags, variables, message):
    result = run_python("-m", "benchmark", "-g", "-m", "./no-model", *flags.split(), **variables)
    assert result.exit_code == 2
    assert len(result.stderr.splitlines()) == 1
    assert message in result.stderr


def test_profile_is_empty_when_no_gpu_times_are_recorded(run_on_gpu):
    result = run_on_gpu("bert", "-p fp16 -s 8 --profile")
    assert "no GPU times were recorded" in result.stdout
    assert result.processes[-1].has_kernel_launch("attention_kernel_batched")
    assert not list(result.directory.glob("csv/traces/*"))
    assert all(pd.read_csv(path).empty for path in result.directory.glob("csv/*profile*.csv"))


RUN_PLAN_SCRIPT = """
import numpy as np
import benchmark
model = benchmark.load_plan("plan.yaml")
for length in (8, 16, 8, 16):
    outputs = model(input_ids=np.ones((1, length), int), attention_mask=np.ones((1, length), int))
    print(outputs["last_hidden_state"].shape)
"""


def test_plan_replays_one_graph_per_shape_and_rejects_wrong_outputs(run_on_gpu, run_python, tmp_path):
    """Rows from the fake kernels enter a plan only under a tolerance that accepts any output."""
    plan_path = tmp_path / "plan.yaml"
    frame = run_on_gpu("bert", "-p fp16 -i 2 -s 8 16 --tolerance 1000").frame
    benchmark.recommend(frame, max_error=1000, plan=plan_path)
    result = run_python("-W", "error::UserWarning", "-c", RUN_PLAN_SCRIPT)
    assert result.stdout.splitlines() == ["(1, 8, 128)", "(1, 16, 128)"] * 2, result.stderr
    [process] = result.processes
    assert len(process.captures) == 2
    assert len(process.filter_calls("graphlaunch")) >= 4

    plan = yaml.safe_load(plan_path.read_text())
    plan["choices"][0]["whole"]["evidence"]["tolerance"] = 0.02
    plan_path.write_text(yaml.safe_dump(plan))
    assert "the plan gives wrong outputs on this host" in run_python("-c", RUN_PLAN_SCRIPT).stderr


@pytest.mark.parametrize(
    "architecture", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("t5", "qwen3_5_text"))]
)
def test_generation_replays_graph_for_every_token(run_python, get_tiny_model, onnx_dir, architecture):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64} if architecture != "t5" else {"d_kv": 64}
    model_directory = get_tiny_model(architecture, tiny_models.GENERATORS[architecture], **sizes)
    flags = f"-g -m {model_directory} -p fp32 fp16 bf16 int4 -b 2 -s 9 --generate 12 -t 1 --onnx_dir {onnx_dir}"
    for row, worker in run_python("-m", "benchmark", *flags.split()).match_rows_to_workers():
        assert row.cuda_graph_used, row.precision
        assert row.note == "", row.precision
        assert len(worker.captures) == 1, row.precision
        assert worker.precisions == GEMM_PRECISIONS[row.precision]
        assert len(worker.filter_calls("graphlaunch")) >= 2 * 11


@pytest.mark.slow
def test_speculative_generation_captures_one_graph_for_each_step_width(run_python, get_tiny_model, onnx_dir):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    model_directory = get_tiny_model("llama", tiny_models.GENERATORS["llama"], **sizes)
    flags = f"-g -m {model_directory} -p fp32 fp16 -s 9 --generate 12 --speculative_tokens 3 -t 1 --onnx_dir {onnx_dir}"
    for row, worker in run_python("-m", "benchmark", *flags.split()).match_rows_to_workers():
        assert row.cuda_graph_used, row.precision
        assert len(worker.captures) == 4, row.precision


@pytest.mark.parametrize(("precision", "kernel"), [("bf16", "attention_kernel_batched"), ("int4", "Dequantize")])
@pytest.mark.slow
def test_bundle_evidence_is_timed_with_kernels_of_bundle(
    run_python, get_tiny_model, onnx_dir, tmp_path, precision, kernel
):
    """In bf16 an environment variable selects the attention kernel. In int4 a run has a session for each shape."""
    checkpoint = get_tiny_model("bert", "AutoModelForSequenceClassification", **tiny_models.WIDE["bert"])
    model_directory = copy_with_tokenizer(checkpoint, tmp_path / "model")
    bundling = run_python("-c", BUNDLING_SCRIPT, model_directory, onnx_dir, precision)
    assert bundling.exit_code == 0, bundling.stderr
    assert json.loads((tmp_path / "out/bundle.json").read_bytes())["evidence"]["as_bundled"]["shape"] == "1x13"
    *_, timed_worker = (process for process in bundling.processes if process.filter_calls("kernel"))
    [predictor] = run_python("out/predict.py", "ab " * 11).processes
    assert predictor.has_kernel_launch(kernel)
    for process_kernel in (kernel, "GemmFpAIntB", "Softmax"):
        assert timed_worker.has_kernel_launch(process_kernel) == predictor.has_kernel_launch(process_kernel)
    assert not timed_worker.captures


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "has_packed_attention"), [("bert", True), ("mpnet", False)])
def test_packed_graph_runs_on_cuda_in_every_precision(
    run_python, get_tiny_model, onnx_dir, tmp_path, architecture, has_packed_attention
):
    checkpoint = get_tiny_model(architecture, "AutoModelForSequenceClassification", **tiny_models.WIDE["bert"])
    input_names = ["input_ids", "attention_mask"]
    model_directory = copy_with_tokenizer(checkpoint, tmp_path / "model", model_input_names=input_names)
    write_table(tmp_path / "rows.csv", text=make_texts(9))
    flags = f"-g -p fp32 fp16 bf16 int4 --data rows.csv --batching packed -b 4 -t 2 --onnx_dir {onnx_dir}"
    result = run_python("-m", "benchmark", "-m", model_directory, *flags.split())
    for row, worker in result.match_rows_to_workers():
        assert ("PackedMultiHeadAttention" in count_operators(row.artifact)) == has_packed_attention
        assert row.attention_kernel in FUSED_ATTENTION_KERNELS or not has_packed_attention
        assert "ran on the CPU" not in row.note
        assert not worker.captures
