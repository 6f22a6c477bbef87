"""The translation to a TensorFlow graph, the two engines that run it, and its conversion to ONNX."""

import os
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmark.core.config import TOLERANCES, Config
from benchmark.engines.base import Job
from benchmark.engines.registry import load_engine_class
from benchmark.execution.workers.cell_runner import check_engine
from benchmark.execution.workers.failures import WorkerError
from benchmark.measure.gpu import list_gpu_names
from exporters.cache.versions import get_library_version
from exporters.spec import ModelSpec, Shape, Unsupported
from tests.support import tiny_models

pytestmark = pytest.mark.skipif(not get_library_version("tensorflow"), reason="needs the tensorflow extra")

ENGINES = ["tensorflow", "tensorflow_xla"]
SHAPES = [Shape(1, 1), Shape(2, 16), Shape(3, 7)]
HEAD_CASES = [
    ("bert", "MaskedLM"),
    ("roberta", "SequenceClassification"),
    ("gpt2", "SequenceClassification"),
    ("distilbert", "TokenClassification"),
    ("albert", "QuestionAnswering"),
    ("gpt2", "CausalLM"),
    ("t5", "Seq2SeqLM"),
]


def load_wrapper(model_directory, model_class="AutoModel", fixed_shape=None):
    from exporters.models import loading

    spec = ModelSpec("tiny", model_directory, "", model_class, input_count=3, fixed_shape=fixed_shape)
    return loading.load_model(spec)


def load_patched_vit(get_tiny_model, activation):
    """Load a one-layer ViT whose pooler applies activation."""
    wrapper = load_wrapper(get_tiny_model("vit", num_hidden_layers=1))
    wrapper.model.pooler.activation.forward = activation
    return wrapper


def compute_max_error(wrapper, precision="fp32", shapes=SHAPES, jit_modes=(False, True)):
    """Return the maximum relative error against PyTorch eager. It is not finite if any output is not finite.

    The batches are padded if the model takes an attention mask.
    """
    import tensorflow as tf

    from exporters.tensorflow.build import build_module
    from exporters.tensorflow.translate import GraphTranslator

    padded = "attention_mask" in wrapper.input_names
    batches = [wrapper.make_inputs(wrapper.info.clamp_shape(shape), padded=padded) for shape in shapes]
    reference_outputs = [wrapper.compute_outputs(inputs) for inputs in batches]
    translator = GraphTranslator(wrapper, precision)
    module, errors = build_module(translator), []
    signature = translator.get_signature()
    for jit_compile in jit_modes:
        function = tf.function(lambda *tensors: module.serve(*tensors), signature, False, jit_compile=jit_compile)
        for inputs, expected_outputs in zip(batches, reference_outputs):
            outputs = function(*(inputs[spec.name].astype(spec.dtype.as_numpy_dtype) for spec in signature))
            for name, expected in expected_outputs.items():
                assert outputs[name].shape == expected.shape
                errors.append(np.linalg.norm(np.float32(outputs[name]) - expected) / np.linalg.norm(expected))
    return np.max(errors)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", tiny_models.ARCHITECTURES)
def test_graph_matches_eager_with_and_without_xla(get_tiny_model, architecture):
    model_directory, model_class = get_tiny_model(architecture), tiny_models.HEADS.get(architecture, "AutoModel")
    if architecture in tiny_models.FIXED_SHAPE_MODELS:
        error = compute_max_error(load_wrapper(model_directory, model_class, Shape(3, 50)), shapes=[Shape(3, 50)])
    else:
        error = compute_max_error(load_wrapper(model_directory, model_class))
    assert error < TOLERANCES["fp32"]


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "head"), HEAD_CASES)
def test_graph_with_head_matches_eager(get_tiny_model, architecture, head):
    model_class = f"AutoModelFor{head}"
    assert compute_max_error(load_wrapper(get_tiny_model(architecture, model_class), model_class)) < TOLERANCES["fp32"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("architecture", ["bert", "llama", "mpnet", "resnet"])
def test_16_bit_graph_has_rounding_error_within_tolerance(get_tiny_model, architecture, precision):
    error = compute_max_error(load_wrapper(get_tiny_model(architecture)), precision)
    assert TOLERANCES["fp32"] < error < TOLERANCES[precision]


def test_fp16_graph_keeps_overflowing_layers_in_fp32(get_tiny_model):
    wrapper = load_wrapper(get_tiny_model("t5", num_layers=1))
    feed_forward = wrapper.model.encoder.block[0].layer[1].DenseReluDense
    feed_forward.wi.weight *= 1e3
    feed_forward.wo.weight *= 1e3
    error = compute_max_error(wrapper, "fp16", [Shape(2, 16)], jit_modes=[False])
    assert TOLERANCES["fp32"] < error < TOLERANCES["fp16"]


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (lambda x: x.lgamma(), "the operator aten.lgamma.default"),
        (lambda x: x.add(x, alpha=2), "aten.add.Tensor with alpha=2"),
        (lambda x: x.div(0.1, rounding_mode="trunc"), "rounding_mode=trunc"),
    ],
)
def test_translation_names_unsupported_operator_or_argument(get_tiny_model, activation, message):
    with pytest.raises(Unsupported, match=message):
        compute_max_error(load_patched_vit(get_tiny_model, activation))


def test_translation_rejects_non_constant_weight(get_tiny_model):
    """oneDNN would cache the weight of the first call."""
    import torch

    wrapper = load_patched_vit(get_tiny_model, lambda x: torch.nn.functional.linear(x, x.mean(0).expand(32, 32)))
    with pytest.raises(Unsupported, match="a weight that is not a constant"):
        compute_max_error(wrapper)


@pytest.mark.slow
def test_operators_unused_by_tiny_architectures_match_eager(get_tiny_model):
    import torch
    from torch.nn import functional

    kernel, ones = torch.randn(4, 1, 3, 3), torch.ones(2)

    def apply_operators(x):
        grid = x.unflatten(1, (2, 4, 4))
        first, second = grid.unbind(1)
        outputs = [
            functional.conv2d(grid, kernel, padding=1, groups=2),
            functional.batch_norm(grid.flatten(2), ones, ones * 3, ones * 2, ones),
            functional.pad(grid, (1, 2, 0, 1), value=0.5),
            torch.baddbmm(first, first, second, beta=0.5, alpha=2),
            torch.stack([first.tril(-1), second.triu(1).flip(2)], -1),
            grid.amax(1) - grid.amin((1,)) + (grid > 0).any(1) + (grid > 0).all(1) * x.mean(),
            (x * 9) // 2 + (x * 9) % 2 + x.floor() + x.erf() + x.exp() + functional.hardtanh(x, -0.1, 0.2),
            x.new_full((x.shape[0], 2), 3.0) + x[:, [-1, 2]] + x[:, 1::20],
        ]
        return torch.cat([output.flatten(1) for output in outputs], 1)

    assert compute_max_error(load_patched_vit(get_tiny_model, apply_operators)) < TOLERANCES["fp32"]


def test_translation_preserves_in_place_update_through_view(get_tiny_model):
    def multiply_slice(x):
        x[:, 3:9] *= 2
        return x

    assert compute_max_error(load_patched_vit(get_tiny_model, multiply_slice), jit_modes=[False]) < TOLERANCES["fp32"]


@pytest.mark.parametrize(
    ("batch_sizes", "lengths"), [([1, 3], [7]), pytest.param([1, 2, 3], [1, 7, 16], marks=pytest.mark.slow)]
)
def test_one_saved_model_supports_both_engines_at_every_shape(run_benchmark, get_tiny_model, batch_sizes, lengths):
    """No tokenizer, three inputs with a padded batch, and one export."""
    frame = run_benchmark(
        [get_tiny_model("bert")], engines=ENGINES, input_counts=[3], batch_sizes=batch_sizes, sequence_lengths=lengths
    )
    assert list(frame.status) == ["ok"] * (len(ENGINES) * len(batch_sizes) * len(lengths)), set(frame.reason)
    assert dict(zip(frame.engine, frame.providers)) == {"tensorflow": "CPU", "tensorflow_xla": "XLA_CPU"}
    assert frame.artifact.nunique() == 1
    assert (frame.size_mb > 0).all()


@pytest.mark.slow
def test_both_engines_run_vision_model_in_16_bit_precisions(run_benchmark, get_tiny_model):
    frame = run_benchmark([get_tiny_model("vit")], engines=ENGINES, precision=["bf16", "fp16"])
    assert list(frame.status) == ["ok"] * 4, set(frame.reason)
    assert (frame.relative_error > TOLERANCES["fp32"]).all()


@pytest.fixture
def job(run_benchmark, get_tiny_model, tmp_path):
    model_directory = get_tiny_model("bert")
    row = run_benchmark([model_directory], engines=["tensorflow"], input_counts=[3], sequence_lengths=[16]).iloc[0]
    spec = ModelSpec("bert", model_directory, "", input_count=3)
    return Job(Config("bert", "tensorflow"), spec, Path(row.artifact), ("last_hidden_state",), (), tmp_path)


def inspect_engine(job, lengths):
    """Run in a worker. For each length, count the compiled XLA programs after `bind` and after two calls of `run`."""
    os.environ["XLA_FLAGS"] += f" --xla_dump_to={job.scratch / 'xla'}"
    import tensorflow as tf

    def count_programs():
        return len(list(job.scratch.glob("xla/*before_optimizations.txt")))

    engine, program_counts = load_engine_class(job.config.engine)(job), []
    for length in lengths:
        input_ids = np.full((1, length), 5)
        engine.bind({"input_ids": input_ids, "attention_mask": input_ids * 0 + 1, "token_type_ids": input_ids * 0})
        count_after_bind = count_programs()
        engine.run()
        engine.run()
        program_counts.append((count_after_bind, count_programs()))
    return {
        "program_counts": program_counts,
        "thread_count": tf.config.threading.get_intra_op_parallelism_threads(),
        "is_torch_imported": "torch" in sys.modules,
    }


def inspect_engine_in_worker(workers, job, lengths, **config_overrides):
    job = replace(job, config=replace(job.config, **config_overrides))
    with workers.open_worker(("tensorflow",), 120) as worker:
        return worker.call_function(inspect_engine, job, lengths)


def test_every_thread_count_has_separate_row_and_is_applied(run_benchmark, get_tiny_model, workers, job):
    frame = run_benchmark(
        [get_tiny_model("bert")], engines=["tensorflow"], input_counts=[3], sequence_lengths=[16], num_threads=[1, 2]
    )
    assert sorted(frame.threads) == [1, 2]
    assert list(frame.status) == ["ok", "ok"]
    for thread_count in (1, 2):
        state = inspect_engine_in_worker(workers, job, [4], threads=thread_count)
        assert state["program_counts"] == [(0, 0)]
        assert state["thread_count"] == thread_count
        assert not state["is_torch_imported"]


@pytest.mark.parametrize("shape_count", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_xla_compiles_every_shape_in_bind_and_never_in_run(workers, job, shape_count):
    state = inspect_engine_in_worker(workers, job, range(1, shape_count + 1), engine="tensorflow_xla")
    assert state["program_counts"] == [(count, count) for count in range(1, shape_count + 1)]


def test_integer_precisions_are_unsupported(run_benchmark, get_tiny_model):
    frame = run_benchmark([get_tiny_model("bert")], engines=ENGINES, precision=["int8", "int4"])
    assert list(frame.status) == ["unsupported"] * 4
    assert frame.reason.str.contains("use fp32, bf16 or fp16").all()


@pytest.mark.skipif(bool(list_gpu_names()), reason="needs a host with no GPU")
def test_command_exits_2_without_results_when_gpu_is_missing(run_command, get_tiny_model, working_directory, workers):
    exit_code, _, stderr = run_command("-m", get_tiny_model("bert"), "-e", "tensorflow", "-g")
    assert exit_code == 2
    assert "GPU" in stderr
    assert not list(working_directory.rglob("*.csv"))
    message = r"finds 0 GPUs.*new environment with the CPU build of torch.*\(docs/tensorflow.md\)$"
    with workers.open_worker(("tensorflow",), 120) as worker, pytest.raises(WorkerError, match=message):
        worker.call_function(check_engine, Config("bert", "tensorflow", "cuda"))


def test_onnx_from_tensorflow_keeps_composite_operators_and_is_fused(
    run_benchmark, get_tiny_model, working_directory, onnx_dir
):
    import onnx

    frame = run_benchmark(
        [get_tiny_model("bert")], model_source="tf", input_counts=[3], batch_sizes=[1, 3], sequence_lengths=[1, 7]
    )
    assert list(frame.status) == ["ok"] * 4, set(frame.reason)
    fusion_row = pd.read_csv(next(working_directory.rglob("benchmark_fusion_*.csv"))).iloc[-1]
    assert fusion_row.attention_expected == 2
    assert fusion_row.attention_fused == 2
    onnx_model = onnx.load(next(Path(onnx_dir).glob("*bert*/i3_export_tf_????????????/model.onnx")))
    operator_counts = Counter(node.op_type for node in onnx_model.graph.node)
    assert onnx_model.producer_name == "tf2onnx"
    assert operator_counts["LayerNormalization"] == 5
    assert operator_counts["Gelu"] == 2
