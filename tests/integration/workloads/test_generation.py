"""`--generate`, with real engines. Tokens are compared with those of transformers' `generate`."""

import json
import math
from pathlib import Path

import onnx
import pytest

import benchmark
from tests.support.datasets import copy_with_processor, copy_with_tokenizer, make_texts, run_bundle, write_sounds
from tests.support.generative_models import LOCAL_MASK_ARCHITECTURES, save_generative_model
from tests.support.tiny_models import ARCHITECTURES, GENERATORS

GRID = {"sequence_lengths": 14, "batch_sizes": 3, "generate": 6, "test_times": 1}
SPECULATIVE_GRID = GRID | {"batch_sizes": 1, "generate": 12, "speculative_tokens": 3}
FAST_ARCHITECTURES = ("gpt2", "t5")
EOS_TOKEN_ID = 2


@pytest.fixture(scope="module")
def get_generative_model(get_tiny_model):
    def get_model_directory(architecture, **overrides):
        """With head_dim=16, ONNX Runtime's attention operator can apply the rotary embedding itself."""
        has_head_size = "head_dim" in ARCHITECTURES.get(architecture, ()) and architecture != "phi3"
        defaults = {"head_dim": 16} if has_head_size else {}
        return get_tiny_model(architecture, GENERATORS[architecture], **defaults | overrides)

    return get_model_directory


@pytest.fixture(scope="module")
def llama(get_generative_model):
    return get_generative_model("llama", tie_word_embeddings=True, vocab_size=400, initializer_range=0.1)


@pytest.fixture(scope="module")
def llama_with_tokenizer(llama, tmp_path_factory):
    """The tokenizer's vocabulary is synthetic, so English text is out of vocabulary."""
    model_directory = tmp_path_factory.mktemp("llama") / "model"
    return copy_with_tokenizer(llama, model_directory, model_input_names=["input_ids", "attention_mask"])


def generate_reference_tokens(model_directory, prompt, max_new_tokens):
    """Return the new tokens of transformers' greedy `generate`, up to but excluding EOS."""
    import transformers

    inputs = transformers.AutoTokenizer.from_pretrained(model_directory)(prompt, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    sequences = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
    tokens = sequences[0, inputs.input_ids.shape[1] :].tolist()
    return tokens[: tokens.index(EOS_TOKEN_ID)] if EOS_TOKEN_ID in tokens else tokens


def list_op_types(artifact_path):
    return [node.op_type for node in onnx.load(artifact_path, load_external_data=False).graph.node]


def test_generate_reports_metrics_and_builds_fused_graph_in_every_precision(run_command, llama, onnx_dir):
    flags = "-e onnxruntime torch torchscript -p fp32 int8 int4 fp16 -b 3 -s 14 --generate 6 -n 1 -t 3"
    exit_code, stdout, _ = run_command("-m", llama, *flags.split(), "--onnx_dir", onnx_dir, "--format", "json")
    frame = benchmark.load("csv").set_index(["engine", "precision"])
    ok_rows = frame[frame.status == "ok"]
    assert exit_code == 0, list(frame.reason)
    assert len(ok_rows) == 7, list(frame.reason)
    assert set(frame.new_tokens) == {6}, list(frame.reason)
    assert set(frame.loc["torchscript"].status) == {"unsupported"}
    assert (ok_rows.checked_items >= 256).all()
    assert (ok_rows.ttft_ms < ok_rows.max_latency_ms).all()
    assert (ok_rows.token_ms > 0).all()
    assert (ok_rows.tokens_per_s > 0).all()
    assert (ok_rows.xs("fp32", level=1).kl_divergence < 1e-8).all()
    assert 0 < frame.kl_divergence["onnxruntime", "int8"] < frame.kl_divergence["onnxruntime", "int4"]
    assert json.loads(stdout)["results"][0]["generation"]["new_tokens"] == 6

    int8_path = Path(frame.artifact["onnxruntime", "int8"])
    decode_op_types = list_op_types(int8_path)
    assert decode_op_types.count("GroupQueryAttention") == 2
    assert decode_op_types.count("MatMulNBits") + decode_op_types.count("MatMulIntegerToFloat") == 2 * 4 + 1
    assert not {"Sin", "Softmax"} & set(decode_op_types)
    int8_graph = onnx.load(int8_path, load_external_data=False).graph
    weight_shapes = {tensor.name: tuple(tensor.dims) for tensor in int8_graph.initializer}
    float_matrix_shapes = {weight_shapes[node.input[1]] for node in int8_graph.node if node.op_type == "MatMul"}
    assert float_matrix_shapes <= {(16, 16)}  # The rotation.
    [table] = [tensor for tensor in int8_graph.initializer if 400 in tensor.dims and math.prod(tensor.dims) >= 400 * 16]
    assert table.data_type in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    initializers = onnx.load(frame.artifact["onnxruntime", "fp32"], load_external_data=False).graph.initializer
    assert sum(400 in initializer.dims for initializer in initializers) == 1
    assert run_command("report", "csv", "--html", "report.html")[0] == 0
    assert "first token ms" in Path("report.html").read_text()


@pytest.mark.parametrize(
    "architecture",
    [name if name in FAST_ARCHITECTURES else pytest.param(name, marks=pytest.mark.slow) for name in GENERATORS],
)
def test_generate_matches_reference_for_architecture(run_benchmark, get_generative_model, architecture):
    frame = run_benchmark(get_generative_model(architecture), engines=["onnxruntime", "torch"], **GRID)
    assert list(frame.status) == ["ok", "ok"], list(frame.reason)
    assert set(frame.model_class) == {GENERATORS[architecture]}
    assert frame.top1_agreement.min() == 1
    assert set(frame.sequence_length) == {0 if architecture == "whisper" else 14}


@pytest.mark.parametrize("architecture", ["gemma2", "gpt_oss", "bart"])
def test_generate_supports_sliding_window_soft_cap_sinks_and_learned_positions(
    run_benchmark, get_generative_model, architecture
):
    [row] = run_benchmark(get_generative_model(architecture), engines="torch", **GRID).itertuples()
    assert row.status == "ok", row.reason
    assert row.relative_error < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("architecture", LOCAL_MASK_ARCHITECTURES)
def test_generate_keeps_window_or_chunk_that_exists_only_in_mask(run_benchmark, working_directory, architecture):
    model_directory = save_generative_model(architecture, working_directory / architecture)
    frame = run_benchmark(str(model_directory), engines=["onnxruntime", "torch"], **GRID)
    assert list(frame.status) == ["ok", "ok"], list(frame.reason)


@pytest.mark.slow
def test_generate_shares_kv_cache_with_unfused_attention(run_benchmark, get_generative_model):
    [row] = run_benchmark(get_generative_model("gemma2"), optimizer_info="no_opt", **GRID).itertuples()
    assert row.status == "ok", row.reason
    assert row.attention_fused == 0
    assert row.attention_expected == 2


@pytest.mark.parametrize(
    "architecture",
    ["mistral", *(pytest.param(name, marks=pytest.mark.slow) for name in ("t5", "qwen3_5_text", "mamba"))],
)
def test_generate_succeeds_on_tensorflow_and_xla(run_benchmark, get_generative_model, architecture):
    frame = run_benchmark(get_generative_model(architecture), engines=["tensorflow", "tensorflow_xla"], **GRID)
    assert list(frame.status) == ["ok", "ok"], list(frame.reason)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["mistral", "t5", "qwen3_5_text"])
def test_generate_succeeds_on_torch2_without_recompilation(run_benchmark, get_generative_model, architecture):
    frame = run_benchmark(get_generative_model(architecture), engines="torch2", precision=["fp32", "int8"], **GRID)
    assert list(frame.status) == ["ok", "ok"], list(frame.reason)


@pytest.mark.parametrize("generator_class", ["ShiftedCacheGenerator", "StaleCacheGenerator", "CachedPromptGenerator"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_generate_reports_mismatch_when_kv_cache_is_incorrect(
    run_benchmark, install_fake_engine, llama, generator_class, precision
):
    engine = install_fake_engine("OnnxRuntime", generator=f"tests.support.fake_engines:{generator_class}")
    [row] = run_benchmark(llama, engines=engine, precision=precision, **GRID).itertuples()
    assert row.status == "mismatch"
    assert "logits differ" in row.reason


def test_generate_reports_mismatch_when_fp32_token_differs_from_transformers(run_benchmark, install_fake_engine, llama):
    engine = install_fake_engine("OnnxRuntime", generator="tests.support.fake_engines:WrongTokenGenerator")
    [row] = run_benchmark(llama, engines=engine, **GRID).itertuples()
    assert row.status == "mismatch"
    assert row.reason == "new token 1 differs from the output of transformers' generate"


def test_generate_reports_reason_for_unsupported_model_or_option(
    run_benchmark, get_tiny_model, llama_with_tokenizer, working_directory
):
    assert "which does not generate" in run_benchmark(get_tiny_model("bert"), engines="torch", **GRID).reason[0]
    frame = run_benchmark(llama_with_tokenizer, engines="torch", sequence_lengths=[60, 61], generate=4, test_times=1)
    assert list(frame.status) == ["ok", "skipped"]
    assert "64 tokens, input and generated combined" in frame.reason[1]
    assert "needs IO binding" in run_benchmark(llama_with_tokenizer, disable_ort_io_binding=True, **GRID).reason[0]
    with pytest.raises(benchmark.UsageError, match="--generate cannot be used with --input_counts"):
        run_benchmark(llama_with_tokenizer, input_counts=1, **GRID)
    with pytest.raises(benchmark.UsageError, match="--speculative_tokens needs --generate"):
        run_benchmark(llama_with_tokenizer, speculative_tokens=3)

    import transformers

    config = transformers.BloomConfig(vocab_size=120, hidden_size=32, n_layer=1, n_head=4)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(working_directory / "bloom")
    [row] = run_benchmark("bloom", engines="torch", **GRID).itertuples()
    assert row.status == "unsupported"
    assert "does not support a static KV cache" in row.reason


def test_plan_and_bundle_from_prompt_file_generate_reference_tokens(
    run_benchmark, llama_with_tokenizer, working_directory
):
    import transformers

    prompts = make_texts(11, max_words=20)
    (working_directory / "prompts.txt").write_text("\n".join(prompts))
    options = GRID | {"sequence_lengths": None, "test_times": None, "rounds": 1}
    frame = run_benchmark(llama_with_tokenizer, data="prompts.txt", **options)
    assert frame.status[0] == "ok"
    assert frame.checked_items[0] >= 256
    assert frame.items_per_s[0] > 0
    benchmark.recommend(frame, plan="plan.yaml", bundle="out")

    tokenizer = transformers.AutoTokenizer.from_pretrained(llama_with_tokenizer, padding_side="left")
    expected = [generate_reference_tokens(llama_with_tokenizer, prompt, 9) for prompt in prompts[:2]]
    deployed_model = benchmark.load_plan("plan.yaml")
    assert deployed_model(tokenizer(prompts[:2], padding=True, return_tensors="np"), max_new_tokens=9) == expected
    with pytest.raises(benchmark.UsageError, match="max_new_tokens is 62: after this prompt, expected 1 to 61"):
        deployed_model(tokenizer(["ab"], return_tensors="np"), max_new_tokens=62)
    results = run_bundle(working_directory / "out", "--max_new_tokens", 9, *prompts[:2])
    assert [result["text"] for result in results] == tokenizer.batch_decode(expected, skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((name, {"engines": ["onnxruntime", "torch"]}) for name in ("gpt2", "gemma2", "t5", "bart", "whisper")),
        ("gemma2", {"optimizer_info": "no_opt"}),
        ("mistral", {"engines": ["tensorflow", "tensorflow_xla", "torch2"]}),
        ("t5", {"engines": ["tensorflow", "torch2"]}),
    ],
)
def test_wide_step_matches_reference(run_benchmark, get_generative_model, architecture, options):
    frame = run_benchmark(get_generative_model(architecture), **SPECULATIVE_GRID, **options)
    assert set(frame.status) == {"ok"}, list(frame.reason)


def test_speculative_row_has_plain_baseline_and_needs_batch_size_1(run_benchmark, llama):
    frame = run_benchmark(llama, engines="torch", **GRID | {"batch_sizes": [1, 3], "speculative_tokens": [0, 3]})
    frame = frame.set_index(["speculative_tokens", "batch_size"])
    assert frame.status.to_dict() == {(0, 1): "ok", (0, 3): "ok", (3, 1): "ok", (3, 3): "skipped"}
    assert "needs -b 1" in frame.reason[3, 3]
    assert frame.tokens_per_step[0, 1] == 1
    assert frame.speedup[0, 1] == 1


@pytest.mark.slow
def test_speculative_plan_and_bundle_generate_reference_tokens(run_benchmark, llama_with_tokenizer, working_directory):
    import transformers

    prompts = make_texts(4, max_words=12)
    (working_directory / "prompts.txt").write_text("\n".join(prompts))
    options = SPECULATIVE_GRID | {"sequence_lengths": None, "generate": 24}
    frame = run_benchmark(llama_with_tokenizer, data="prompts.txt", **options)
    benchmark.recommend(frame, plan="plan.yaml", bundle="out")
    assert json.loads(Path("out/bundle.json").read_bytes())["speculative_tokens"] == 3

    tokenizer = transformers.AutoTokenizer.from_pretrained(llama_with_tokenizer, padding_side="left")
    expected = [generate_reference_tokens(llama_with_tokenizer, prompt, 24) for prompt in prompts]
    deployed_model = benchmark.load_plan("plan.yaml")
    assert list(deployed_model.routes[0].workload.step_costs) == [1, 2, 3, 4]
    assert [deployed_model(tokenizer(prompt, return_tensors="np"))[0] for prompt in prompts] == expected
    assert deployed_model(tokenizer(prompts, padding=True, return_tensors="np")) == expected
    results = run_bundle(working_directory / "out", *prompts)
    assert [result["text"] for result in results] == tokenizer.batch_decode(expected, skip_special_tokens=True)


def test_whisper_is_scored_by_word_error_rate(run_benchmark, get_generative_model, working_directory):
    checkpoint = copy_with_tokenizer(
        get_generative_model("whisper", initializer_range=0.5), working_directory / "source"
    )
    sizes = {"feature_size": 8, "chunk_length": 1, "hop_length": 400}
    model_directory = copy_with_processor(
        checkpoint, working_directory / "whisper", feature_extractor_type="WhisperFeatureExtractor", **sizes
    )
    write_sounds(working_directory / "audio", 5)
    frame = run_benchmark(model_directory, engines="torch", data="audio", **GRID | {"sequence_lengths": None})
    assert frame.task_metric[0] == "word_error_rate", frame.reason[0]
    assert frame.data_rows[0] == 5, frame.reason[0]
    assert frame.task_score[0] == 0, frame.reason[0]
    assert "add --generate" in run_benchmark(model_directory, engines="torch", data="audio").reason[0]


def test_generate_sweep_file_supports_instances_untimed_validation_and_resume(
    run_command, llama, onnx_dir, working_directory
):
    defaults = f'models = ["{llama}"]\ngenerate = [1, 3]\nnum_threads = 1\nonnx_dir = "{onnx_dir}"\ntest_times = 2\n'
    runs = "[[run]]\nsequence_lengths = 5\ninstances = 2\n[[run]]\nbatch_sizes = 0\nvalidate_onnx = true\n"
    (working_directory / "sweep.toml").write_text(defaults + runs)
    assert run_command("sweep", "sweep.toml", "--record", "run.jsonl")[0] == 0
    frame = benchmark.load("run.jsonl")
    assert sorted(zip(frame.new_tokens, frame.batch_size)) == [(1, 0), (1, 1), (3, 0), (3, 1)]
    has_timed_decode = (frame.new_tokens == 3) & (frame.batch_size == 1) & (frame.status == "ok")
    assert list(frame.tokens_per_s.notna()) == list(has_timed_decode)
    assert run_command("--resume", "run.jsonl")[0] == 0
    assert benchmark.load("run.jsonl").median_latency_ms.equals(frame.median_latency_ms)
