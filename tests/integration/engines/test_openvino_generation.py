"""`-e openvino --generate`. The output check compares each row with PyTorch fp32 and transformers' `generate`."""

import json
from pathlib import Path

import pytest

import benchmark
from benchmark.core.config import Config
from benchmark.engines.openvino import runtime
from benchmark.measure.host import supports_precision
from tests.support.datasets import make_texts, run_bundle
from tests.support.generative_models import generate_expected_tokens, make_byte_tokenizer, save_generative_model
from tests.support.tiny_models import ARCHITECTURES, GENERATORS, HYBRID_ARCHITECTURES

GRID = {"engines": "openvino", "sequence_lengths": 14, "batch_sizes": 3, "generate": 6, "test_times": 1}
SPECULATIVE_GRID = GRID | {"batch_sizes": [1, 3], "speculative_tokens": [0, 3]}
CAUSAL_CLASS = "AutoModelForCausalLM"


def test_quantized_decoder_is_less_accurate_with_fewer_bits(run_benchmark, get_tiny_model):
    options = {"head_dim": 16, "tie_word_embeddings": True, "vocab_size": 400, "initializer_range": 0.1}
    model_directory = get_tiny_model("llama", CAUSAL_CLASS, **options)
    frame = run_benchmark(model_directory, precision=["int8", "int4", "bf16"], **GRID).set_index("precision")
    bf16_status = "ok" if supports_precision("bf16") else "unsupported"
    assert frame.status.tolist() == ["ok", "ok", bf16_status], frame.reason.tolist()
    assert 0 < frame.kl_divergence["int8"] < frame.kl_divergence["int4"]
    assert "VNNI" in frame.note["int8"] or "groups of 32" in frame.note["int8"]


@pytest.mark.parametrize(
    ("precision", "generates", "cpu_feature", "expected_size"),
    [
        ("int8", True, "avx_vnni", 32),
        ("int4", True, "avx512_vnni", 32),
        ("int8", True, "avx2", 0),
        ("fp32", True, "avx_vnni", 0),
        ("int8", False, "avx_vnni", 0),
    ],
)
def test_activations_are_quantized_only_in_quantized_generation_with_vnni(
    monkeypatch, precision, generates, cpu_feature, expected_size
):
    monkeypatch.setattr(runtime, "get_cpu_features", lambda: {cpu_feature})
    monkeypatch.setattr(Config, "is_generation", generates)
    assert runtime.get_activation_group_size(Config("model", "openvino", precision=precision)) == expected_size


@pytest.mark.slow
@pytest.mark.parametrize("architecture", GENERATORS)
def test_plain_and_speculative_steps_match_reference(run_benchmark, get_tiny_model, architecture):
    overrides = {"head_dim": 16} if "head_dim" in ARCHITECTURES[architecture] and architecture != "phi3" else {}
    frame = run_benchmark(get_tiny_model(architecture, GENERATORS[architecture], **overrides), **SPECULATIVE_GRID)
    assert sorted(frame.status) == ["ok", "ok", "ok", "skipped"], frame.reason.tolist()
    assert frame.relative_error.max() < 1e-4
    assert not frame.note.str.contains("copies the KV cache").any()


@pytest.mark.slow
def test_unfused_attention_matches_reference_and_has_note(run_benchmark, working_directory):
    frame = run_benchmark(save_generative_model("llama4_text", working_directory / "model"), **SPECULATIVE_GRID)
    assert sorted(frame.status) == ["ok", "ok", "ok", "skipped"], frame.reason.tolist()
    assert frame[frame.status == "ok"].note.str.contains("copies the KV cache").all()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", HYBRID_ARCHITECTURES)
def test_hybrid_decoder_matches_reference_and_refuses_speculation(run_benchmark, get_tiny_model, architecture):
    frame = run_benchmark(get_tiny_model(architecture, CAUSAL_CLASS), **SPECULATIVE_GRID)
    statuses = frame.set_index(["speculative_tokens", "batch_size"]).status
    assert statuses[0].tolist() == ["ok", "ok"], frame.reason.tolist()
    assert statuses[3, 1] == "unsupported"


@pytest.mark.slow
def test_encoder_decoder_runs_quantized_and_its_bundle_matches_transformers(run_benchmark, working_directory):
    model_directory = save_generative_model("t5", working_directory / "t5")
    frame = run_benchmark(model_directory, precision=["fp32", "int8", "int4"], **GRID)
    assert frame.status.tolist() == ["ok"] * 3, frame.reason.tolist()
    benchmark.recommend(frame[frame.precision == "fp32"], bundle="out")
    prompts = ["a short one", "and a longer second prompt"]
    expected = generate_expected_tokens(model_directory, "t5", prompts, 6)
    texts = [result["text"] for result in run_bundle(working_directory / "out", *prompts)]
    assert texts == make_byte_tokenizer().batch_decode(expected, skip_special_tokens=True)


@pytest.mark.slow
def test_tuned_plan_and_bundle_match_transformers_and_serve_requests(run_benchmark, working_directory, onnx_dir):
    model_directory = save_generative_model("llama", working_directory / "llama", {"eos_token_id": None}, head_dim=16)
    prompts = make_texts(40, max_words=5)
    Path("prompts.txt").write_text("\n".join(prompts))
    options = {"engines": "openvino", "data": "prompts.txt", "generate": 6, "num_threads": 1, "onnx_dir": onnx_dir}
    finalists = benchmark.tune(models=model_directory, precision="fp32", rounds=1, **options)
    benchmark.recommend(finalists[finalists.engine == "openvino"], plan="plan.yaml", bundle="out")
    assert json.loads(Path("out/bundle.json").read_bytes())["engine"]["name"] == "openvino"
    tokenizer = make_byte_tokenizer()
    expected = generate_expected_tokens(model_directory, "llama", prompts[:2], 6)
    assert benchmark.load_plan("plan.yaml")(tokenizer(prompts[:2], padding=True, return_tensors="np")) == expected
    texts = [result["text"] for result in run_bundle(working_directory / "out", *prompts[:2])]
    assert texts == tokenizer.batch_decode(expected, skip_special_tokens=True)

    load_options = {"request_rate": 10, "batch_sizes": 4, "sequence_lengths": None, "test_times": 10, "rounds": 1}
    [row] = run_benchmark(model_directory, **options | load_options).itertuples()
    assert row.status in ("ok", "overloaded"), row.reason
    assert row.achieved_rate > 0
