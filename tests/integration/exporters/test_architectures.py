"""Mixtures of experts, windowed and block-sparse attention, multiple choice, image to text, and layout models."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmark.execution.workers.failures import FailureType, classify_error
from exporters.cache.store import ArtifactCache
from exporters.cache.versions import get_library_version
from exporters.data.built_in import CALIBRATION
from exporters.models import loading
from exporters.onnx import export
from exporters.onnx.steps import graph_steps
from exporters.spec import GraphSpec, ModelError, ModelSpec, NeedsFixedShape, Shape, Unsupported
from exporters.torch import program, quantization
from exporters.torch.tracing import make_traceable
from tests.support import tiny_models
from tests.support.export_checks import assert_all_ok, count_operators

CPU_PROVIDERS = ["CPUExecutionProvider"]
CLASSIFIER = "AutoModelForSequenceClassification"
ENGINES = ["onnxruntime", "torch", "torchscript"]


def make_spec(directory, model_class="AutoModel", **overrides):
    return ModelSpec(Path(directory).name, directory, directory, model_class, **{"input_count": 2} | overrides)


@pytest.fixture
def build_graph(onnx_dir):
    """`build_graph(spec)` returns the model's fused ONNX artifact. Keyword arguments are passed to `GraphSpec`."""
    cache = ArtifactCache(Path(onnx_dir))

    def resolve_step(step):
        return cache.find_artifact(step) or cache.build_artifact(step, list(map(resolve_step, step.dependencies)))

    return lambda spec, **options: resolve_step(graph_steps(spec, GraphSpec(**options), CALIBRATION)[-1])


def assert_graph_matches_transformers(graph_path, spec, inputs):
    """Compare the graph with a newly loaded model at the unpadded positions."""
    reference_model = getattr(transformers, spec.model_class).from_pretrained(spec.directory)
    with torch.no_grad():
        expected_outputs = reference_model(**{name: torch.from_numpy(array) for name, array in inputs.items()})
    session = ort.InferenceSession(graph_path, providers=CPU_PROVIDERS)
    mask = inputs.get("attention_mask")
    for output, actual in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        expected = expected_outputs[output.name].numpy()
        unpadded = mask > 0 if mask is not None and expected.shape[:-1] == mask.shape else ...
        np.testing.assert_allclose(actual[unpadded], expected[unpadded], atol=2e-5)


def test_mixtral_graph_routes_tokens_dynamically(run_benchmark, get_tiny_model):
    model_directory = get_tiny_model("mixtral")
    frame = run_benchmark(model_directory, engines=ENGINES, input_counts=2, sequence_lengths=[1, 16])
    assert_all_ok(frame)
    random_ids = np.random.default_rng(0).integers(3, 120, (3, 40))
    # A constant sequence routes no token to some experts.
    for input_ids in (random_ids, np.full((1, 9), 7), np.full((1, 9), 99)):
        inputs = {"input_ids": input_ids, "attention_mask": np.ones_like(input_ids)}
        assert_graph_matches_transformers(frame.artifact[0], make_spec(model_directory), inputs)


def test_int8_and_int4_quantize_every_expert_and_no_router(run_benchmark, get_tiny_model):
    model_directory = get_tiny_model("mixtral")
    int8_frame = run_benchmark(model_directory, engines=ENGINES, precision="int8", input_counts=2, sequence_lengths=16)
    assert_all_ok(int8_frame)
    int4_frame = run_benchmark(model_directory, precision="int4", input_counts=2, sequence_lengths=16)
    matmul_count = 2 * (4 + 2 * 4)  # 2 layers, each with 4 attention projections and 2 MatMuls in each of 4 experts.
    for frame, quantized_operator in ((int8_frame, "MatMulIntegerToFloat"), (int4_frame, "MatMulNBits")):
        operator_counts = count_operators(frame.artifact[0])
        assert operator_counts[quantized_operator] == matmul_count
        assert operator_counts["MatMul"] == 2

    wrapper = loading.load_model(make_spec(model_directory))
    quantization.quantize_model(wrapper, [], False, True)
    float_modules = [name.rsplit(".", 2)[-2] for name, weight in wrapper.named_parameters() if weight.ndim > 1]
    assert float_modules == ["embed_tokens", "gate", "gate"]


@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss", "deepseek_v3", "switch_transformers"])
def test_traceable_experts_match_original_experts(get_tiny_model, architecture):
    wrapper = loading.load_model(make_spec(get_tiny_model(architecture)))
    traceable = make_traceable(wrapper, ())
    assert traceable is not wrapper
    for variant, shape in enumerate([Shape(1, 1), Shape(2, 3), Shape(3, 31)]):
        tensors = wrapper.to_tensors(wrapper.make_inputs(shape, variant))
        torch.testing.assert_close(traceable(*tensors), wrapper(*tensors))


def test_unknown_expert_layout_is_unsupported_instead_of_skipped(run_benchmark, working_directory):
    overrides = {"num_key_value_heads": 2, "kv_channels": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model("jetmoe", **tiny_models.BERT | overrides)
    transformers.AutoModel.from_config(config).save_pretrained(working_directory / "m")
    frame = run_benchmark("m", engines=["torch", "torchscript"], precision=["fp32", "int8"])
    assert frame.status.tolist() == ["ok", "unsupported", "unsupported", "unsupported"]
    assert frame.reason[1:].str.contains("JetMoeParallelExperts").all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "model_class", "shape"),
    [
        ("longformer", "AutoModel", Shape(2, 100)),
        ("big_bird", "AutoModel", Shape(2, 100)),
        ("big_bird", "AutoModel", Shape(1, 8)),
        ("phi3", "AutoModel", Shape(2, 50)),
        ("phi3", "AutoModel", Shape(1, 2)),
        ("longformer", CLASSIFIER, Shape(3, 33)),
        ("longformer", "AutoModel", Shape(1, 1)),
        ("led", "AutoModel", Shape(2, 50)),
        ("bigbird_pegasus", "AutoModel", Shape(2, 50)),
    ],
)
def test_length_dependent_model_exports_only_with_fixed_shape(
    build_graph, get_tiny_model, architecture, model_class, shape
):
    spec = make_spec(get_tiny_model(architecture, model_class), model_class)
    with pytest.raises(NeedsFixedShape) as error_info:
        build_graph(spec)
    assert classify_error(error_info.value)[0] is FailureType.NEEDS_FIXED_SHAPE
    artifact = build_graph(replace(spec, fixed_shape=shape))
    assert ort.InferenceSession(artifact.path, providers=CPU_PROVIDERS).get_inputs()[0].shape == list(shape)
    for padded in (False, True):
        assert_graph_matches_transformers(artifact.path, spec, loading.load_model(spec).make_inputs(shape, 1, padded))


def test_longformer_is_ok_at_length_100(run_benchmark, get_tiny_model):
    engines = ["onnxruntime", "torchscript"]
    assert_all_ok(run_benchmark(get_tiny_model("longformer"), engines=engines, input_counts=2, sequence_lengths=100))


@pytest.mark.parametrize("model_class", ["AutoModel", CLASSIFIER])
@settings(derandomize=True, deadline=None, max_examples=15)
@given(length=st.integers(1, 70), seed=st.integers(0, 99))
@pytest.mark.slow
def test_traceable_windowed_attention_matches_longformer_for_any_mask(get_tiny_model, model_class, length, seed):
    wrapper = loading.load_model(make_spec(get_tiny_model("longformer", model_class), model_class))
    inputs = wrapper.make_inputs(Shape(2, length), seed)
    traceable = make_traceable(wrapper, wrapper.to_tensors(inputs))
    inputs["attention_mask"][:, 1:] = np.random.default_rng(seed).integers(0, 2, (2, length - 1))
    torch.testing.assert_close(traceable(*wrapper.to_tensors(inputs)), wrapper(*wrapper.to_tensors(inputs)))


def load_patched_bert(get_tiny_model, transform, **spec_overrides):
    """Load a one-layer BERT that applies transform to its embeddings."""
    wrapper = loading.load_model(make_spec(get_tiny_model("bert", num_hidden_layers=1), **spec_overrides))
    wrapper.model.embeddings.dropout.forward = transform
    return wrapper


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x * 2 if x.shape[1] > 40 else x,
        lambda x: x * 2 if x.shape[1] == 48 else x,
        lambda x: x * 2 if x.shape[1] % 4 else x,
        lambda x: x * 2 if x.shape[0] > 8 else x,
    ],
)
def test_capture_program_needs_fixed_shape_when_model_branches_on_shape(get_tiny_model, transform):
    with pytest.raises(NeedsFixedShape):
        program.capture_program(load_patched_bert(get_tiny_model, transform))


def test_capture_program_names_function_with_data_dependent_branch(get_tiny_model):
    wrapper = load_patched_bert(get_tiny_model, lambda x: x * 2 if x.sum() > 0 else x, fixed_shape=Shape(1, 4))
    with pytest.raises(Unsupported) as error_info:
        program.capture_program(wrapper)
    assert classify_error(error_info.value)[1] == (
        "torch.export cannot export this model, because BertEmbeddings.forward has a data-dependent branch or shape: "
        "use -e torch"
    )


def test_export_model_names_operator_without_onnx_translation(get_tiny_model, monkeypatch, tmp_path):
    wrapper = load_patched_bert(get_tiny_model, torch.lgamma, fixed_shape=Shape(1, 4))
    monkeypatch.setattr(loading, "load_model", lambda _: wrapper)
    with pytest.raises(Unsupported, match=r"has no translation for the operator \w+\.lgamma: use -e torch$"):
        export.export_model(tmp_path, wrapper.spec)


@pytest.mark.slow
def test_multiple_choice_graph_accepts_any_choice_count(run_benchmark, get_tiny_model):
    model_class = "AutoModelForMultipleChoice"
    model_directory = get_tiny_model("xlm-roberta", model_class)
    frame = run_benchmark(model_directory, engines=ENGINES, model_class=model_class, input_counts=2)
    assert_all_ok(frame)
    assert frame.attention_fused[0] == 2
    rng = np.random.default_rng(0)
    for choice_count in (2, 5):
        input_ids = rng.integers(3, 120, (3, choice_count, 9))
        mask = (np.arange(9) < rng.integers(1, 10, (3, choice_count, 1))).astype(np.int64)
        inputs = {"input_ids": input_ids, "attention_mask": mask}
        assert_graph_matches_transformers(frame.artifact[0], make_spec(model_directory, model_class), inputs)


@pytest.mark.slow
def test_trocr_graph_fuses_every_attention(run_benchmark, get_tiny_model):
    frame = run_benchmark(
        get_tiny_model("trocr"), model_class=tiny_models.HEADS["trocr"], batch_sizes=[1, 3], sequence_lengths=[1, 9]
    )
    assert_all_ok(frame)
    assert frame.attention_fused[0] == 6
    assert frame.attention_expected[0] == 6


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "target"), [("layoutlmv3", "cpu"), ("layoutlm", "cuda"), ("lilt", "cpu")])
def test_layout_graph_takes_bounding_boxes(build_graph, get_tiny_model, architecture, target):
    spec = make_spec(get_tiny_model(architecture))
    inputs = loading.load_model(spec).make_inputs(Shape(2, 11), padded=True)
    assert inputs["bbox"].shape == (2, 11, 4)
    assert inputs["bbox"].any()
    assert_graph_matches_transformers(build_graph(spec, target=target).path, spec, inputs)


def test_make_inputs_tokenizes_text_when_tokenizer_requires_bounding_boxes(tmp_path):
    model_directory = tiny_models.save_model("layoutlmv3", tmp_path)
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "\u0120", *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    transformers.LayoutLMv3Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(model_directory)
    [input_ids] = loading.load_model(make_spec(str(model_directory))).make_inputs(Shape(1, 20))["input_ids"]
    assert input_ids[0] == vocabulary["<s>"]
    assert input_ids[-1] == vocabulary["</s>"]
    assert input_ids.max() < len(tokens)


def test_make_inputs_uses_preprocessor_image_size_for_detector(tmp_path):
    model_directory = tiny_models.save_model("detr", tmp_path)
    (model_directory / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 80, "longest_edge": 133}}')
    wrapper = loading.load_model(make_spec(str(model_directory), tiny_models.HEADS["detr"]))
    assert wrapper.make_inputs(Shape(2, 0))["pixel_values"].shape == (2, 3, 80, 80)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "precision"), [("mixtral", "int8"), ("longformer", "fp32")])
def test_torch_compile_supports_traceable_replacement_modules(run_benchmark, get_tiny_model, architecture, precision):
    frame = run_benchmark(
        get_tiny_model(architecture), engines="torch2", precision=precision, input_counts=2, sequence_lengths=20
    )
    assert_all_ok(frame)


@pytest.mark.skipif(bool(get_library_version("timm")), reason="needs an environment without timm")
def test_load_model_names_missing_package_and_install_command(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "detr", "backbone": "resnet50", "use_timm_backbone": true}')
    with pytest.raises(ModelError, match=r"it needs the timm package, so install that with `pip install timm`$"):
        loading.load_model(ModelSpec("detr", str(tmp_path), "", random_weights=True))
