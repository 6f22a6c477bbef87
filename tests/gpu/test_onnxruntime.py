"""ONNX Runtime's CUDA provider on a real GPU."""

import os
import subprocess
import sys

import pytest

import benchmark
from benchmark.engines.onnxruntime import providers
from benchmark.measure.gpu import list_gpu_names
from tests.support import datasets, tiny_models
from tests.support.engine_assertions import assert_all_ok, run_rejected_command

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("architecture", "input_count"), [("bert", 1), ("bert", 3), ("gpt2", 2), ("llama", 2), ("t5", 2), ("bart", 2)]
)
@pytest.mark.parametrize("cudnn", [True, False])
def test_fused_kernels_match_reference_in_every_precision(
    working_directory, get_tiny_model, onnx_dir, architecture, input_count, cudnn
):
    """With cuDNN attention disabled, a Hopper GPU selects the kernels that older GPUs use."""
    flags = f"-g -p fp32 fp16 bf16 int4 -i {input_count} -b 1 3 -s 13 -t 2 --onnx_dir {onnx_dir}".split()
    model_directory = get_tiny_model(architecture, **tiny_models.WIDE.get(architecture, {}))
    variables = {} if cudnn else {"ORT_ENABLE_CUDNN_FLASH_ATTENTION": "0"}
    subprocess.run([sys.executable, "-m", "benchmark", "-m", model_directory, *flags], env=os.environ | variables)
    frame = benchmark.load("csv")
    assert_all_ok(frame)
    assert frame.cuda_graph_used.all()
    assert not frame[frame.precision != "fp32"].attention_kernel.str.contains("MATH").any()
    assert set(frame.gpu) <= set(list_gpu_names())


@pytest.mark.parametrize("architecture", ["vit", "whisper", "mixtral"])
def test_vision_speech_and_moe_models_match_reference(run_benchmark, get_tiny_model, architecture):
    options = {"use_gpu": True, "precision": ["fp32", "fp16", "bf16"], "batch_sizes": [1, 3]}
    frame = run_benchmark([get_tiny_model(architecture)], **options)
    assert_all_ok(frame)
    assert all(names.startswith(providers.CUDA) for names in frame.providers)
    assert (frame.provider_share > 0.5).all()
    assert set(frame.cuda_graph_used) == {architecture != "mixtral"}  # A replay would reuse one input's expert routing.


def test_every_optimizer_and_mask_index_match_reference(run_benchmark, get_tiny_model):
    options = {"use_gpu": True, "precision": ["fp16", "bf16", "int4"], "input_counts": 2, "sequence_lengths": 13}
    model_directory = get_tiny_model("bert", **tiny_models.WIDE["bert"])
    assert_all_ok(run_benchmark(model_directory, optimizer_info=["by_ort", "no_opt"], **options))
    assert_all_ok(run_benchmark(model_directory, use_mask_index=True, **options))


@pytest.mark.parametrize(
    ("options", "expects_cuda_graph"),
    [({}, True), ({"disable_cuda_graph": True}, False), ({"disable_ort_io_binding": True}, False)],
)
def test_outputs_match_reference_for_new_shapes_and_inputs(run_benchmark, get_tiny_model, options, expects_cuda_graph):
    grid = {"batch_sizes": [1, 3], "sequence_lengths": [7, 16], "input_counts": [3]}
    frame = run_benchmark([get_tiny_model("bert")], use_gpu=True, validate_onnx=True, **grid, **options)
    assert_all_ok(frame)
    assert set(frame.cuda_graph_used) == {expects_cuda_graph}, list(frame.note)


def test_provider_option_sets_produce_separate_rows(run_benchmark, get_tiny_model):
    option_sets = ["cudnn_conv_algo_search=HEURISTIC", "cudnn_conv_algo_search=EXHAUSTIVE"]
    frame = run_benchmark([get_tiny_model("resnet")], provider=["cuda"], provider_options=option_sets)
    assert_all_ok(frame)
    assert sorted(frame.provider_options) == sorted(option_sets)


def test_unknown_option_invalid_device_id_and_hidden_gpu_are_reported(run_command, working_directory, monkeypatch):
    option_flags = ["-g", "--provider_options", "cudnn_conv_algo=DEFAULT"]
    assert "cudnn_conv_algo" in run_rejected_command(run_command, working_directory, *option_flags)
    assert "did not start" in run_rejected_command(run_command, working_directory, "-g", "--device_id", "200")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "cuda      unavailable" in run_command("doctor", "-e", "onnxruntime")[1]


@pytest.mark.parametrize("architecture", ["bert", "mpnet"])
def test_packed_batches_match_reference(run_benchmark, get_tiny_model, working_directory, architecture):
    checkpoint = get_tiny_model(architecture, "AutoModelForSequenceClassification", **tiny_models.WIDE["bert"])
    input_names = ["input_ids", "attention_mask"]
    directory = datasets.copy_with_tokenizer(checkpoint, working_directory / "model", model_input_names=input_names)
    data_path = datasets.write_table(working_directory / "rows.csv", text=datasets.make_texts(21))
    options = {"precision": ["fp32", "fp16", "bf16", "int4"], "batch_sizes": [1, 8], "sequence_lengths": None}
    assert_all_ok(run_benchmark(directory, use_gpu=True, data=data_path, batching="packed", **options))
