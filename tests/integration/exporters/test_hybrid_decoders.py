"""Decoders with convolution or recurrent state, and longrope, against transformers' forward pass and `generate`."""

import copy
import functools
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
import transformers

from benchmark.engines.onnxruntime.session import CachedSession
from exporters.generation.linear_attention import CHUNK_SIZE, compute_linear_attention
from exporters.models.eager_decoder import EagerDecoder
from exporters.models.loading import detect_default_class, load_model
from exporters.onnx import serialization
from exporters.onnx.export import export_model
from exporters.onnx.state_lowering import lower_state_operators
from exporters.parity.check import check_parity
from exporters.pipeline.decoding import generate_tokens
from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.request import Request
from exporters.pipeline.speculation import SpeculativeDecoder
from exporters.spec import DECODE, GENERATION_HEADS, STATE_SPECULATION_REASON, ModelSpec
from tests.support.generative_models import VOCABULARY_SIZE, make_byte_tokenizer, open_generation_pipeline
from tests.support.tiny_models import HYBRID_ARCHITECTURES, save_model

MODEL_CLASS = "AutoModelForCausalLM"
STEP_COUNT = 6
GENERATE_OPTIONS = {"max_new_tokens": STEP_COUNT, "do_sample": False, "eos_token_id": None}
GENERATE_OPTIONS |= {"output_logits": True, "return_dict_in_generate": True}
RESCALE_LENGTH = 32
LONGROPE_LENGTHS = [(30, 5, 28, 40), (32, 33, 31, 27)]
"""Rows that cross `RESCALE_LENGTH` in different steps, that stay below it, and that start above it."""
REQUEST_LENGTHS = [(11, 2, 7), (1, 1, 1), (1, 9, 4)]
"""The row lengths of consecutive requests on one allocation. Some are shorter than a convolution's kernel."""


def select_fast(*fast_architectures):
    """Return every hybrid architecture as a parameter, marked slow unless it is one of `fast_architectures`."""
    return [
        name if name in fast_architectures else pytest.param(name, marks=pytest.mark.slow)
        for name in HYBRID_ARCHITECTURES
    ]


@pytest.fixture(scope="module")
def get_spec(tmp_path_factory):
    @functools.cache
    def save_checkpoint(architecture):
        directory = save_model(architecture, tmp_path_factory.mktemp(architecture), MODEL_CLASS, initializer_range=0.2)
        return ModelSpec("tiny", str(directory), "identity", MODEL_CLASS, input_count=2, stage=DECODE)

    return save_checkpoint


def make_left_padded_batch(lengths):
    width = max(lengths)
    tokens = np.random.default_rng(width).integers(3, 120, (len(lengths), width))
    return {"input_ids": tokens, "attention_mask": (np.arange(width)[::-1] < np.array(lengths)[:, None]).astype(int)}


def assert_matches_transformers(decoder, spec, request_lengths=REQUEST_LENGTHS, rescale_length=0):
    """Compare each row with `generate` on it alone, and the last logits also with a forward pass without a cache."""
    model = transformers.AutoModelForCausalLM.from_pretrained(spec.directory).requires_grad_(False)
    decoder.allocate(len(request_lengths[0]), max(map(max, request_lengths)) + STEP_COUNT)
    for lengths in request_lengths:
        inputs = make_left_padded_batch(lengths)
        loop = generate_tokens(decoder, inputs, None, STEP_COUNT, rescale_length=rescale_length)
        steps = [(tokens, decoder.logits()) for tokens in loop]
        tokens, logits = (np.stack(values, 1) for values in zip(*steps))
        for row, length in enumerate(lengths):
            prompt = torch.tensor(inputs["input_ids"][row, -length:])[None]
            expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), **GENERATE_OPTIONS)
            assert tokens[row].tolist() == expected.sequences[0, length:].tolist()
            tolerance = 1e-4 * np.abs(logits).max()
            np.testing.assert_allclose(logits[row], torch.cat(expected.logits), atol=tolerance)
            uncached_logits = model(expected.sequences[:, :-1], use_cache=False).logits
            np.testing.assert_allclose(logits[row, -1], uncached_logits[0, -1], atol=tolerance)


def open_cached_session(graph_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(graph_path, options, providers=["CPUExecutionProvider"])
    return CachedSession(session, None, device=("cpu", 0))


@pytest.mark.parametrize("architecture", select_fast("qwen3_5_text", "lfm2", "mamba", "mamba2"))
def test_eager_decoder_matches_transformers_on_padded_consecutive_requests(get_spec, architecture):
    decoder = EagerDecoder(load_model(get_spec(architecture)))
    assert_matches_transformers(decoder, get_spec(architecture))
    assert decoder.get_speculation_unsupported_reason() == STATE_SPECULATION_REASON


@pytest.mark.parametrize("architecture", select_fast("qwen3_5_text", "lfm2", "mamba", "mamba2"))
def test_each_state_tensor_affects_next_token_but_not_next_prompt(get_spec, architecture):
    decoder, inputs = EagerDecoder(load_model(get_spec(architecture))), make_left_padded_batch([9])
    decoder.allocate(1, 11)
    list(generate_tokens(decoder, inputs, None, 2))
    expected_logits = decoder.logits()
    for tensor in decoder.state:
        steps = generate_tokens(decoder, inputs, None, 2)
        next(steps)
        tensor.zero_()
        next(steps)
        assert np.abs(decoder.logits() - expected_logits).max() > 1e-2 * np.abs(expected_logits).max()
        tensor.fill_(np.nan)
    list(generate_tokens(decoder, inputs, None, 2))
    np.testing.assert_array_equal(decoder.logits(), expected_logits)


@pytest.mark.parametrize("architecture", select_fast("qwen3_5_text"))
def test_onnx_graph_matches_transformers_before_and_after_lowering(get_spec, tmp_path, architecture):
    spec = get_spec(architecture)
    metadata = export_model(tmp_path, spec)
    assert metadata["columns"]["operators"]["CausalConvWithState"] > 0
    decoder = open_cached_session(tmp_path / metadata["file"])
    assert_matches_transformers(decoder, spec)
    assert decoder.get_speculation_unsupported_reason() == STATE_SPECULATION_REASON

    model = ir.load(tmp_path / metadata["file"])
    lower_state_operators(model.graph)
    (tmp_path / "lowered").mkdir()
    operators = serialization.save_model(model, tmp_path / "lowered", metadata)["columns"]["operators"]
    assert not {"CausalConvWithState", "LinearAttention"} & set(operators)
    assert_matches_transformers(open_cached_session(tmp_path / "lowered" / metadata["file"]), spec)


def test_multimodal_qwen3_5_checkpoint_generates_with_its_language_head(tmp_path):
    text_config = HYBRID_ARCHITECTURES["qwen3_5_text"] | {"vocab_size": VOCABULARY_SIZE, "initializer_range": 0.2}
    vision_config = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=copy.deepcopy(text_config), vision_config=vision_config)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    make_byte_tokenizer().save_pretrained(tmp_path)
    spec = ModelSpec("tiny", str(tmp_path), "", "AutoModel")
    assert detect_default_class(spec, GENERATION_HEADS, generates=True) == MODEL_CLASS
    assert detect_default_class(spec, GENERATION_HEADS) == "AutoModelForImageTextToText"

    task, decoder = open_generation_pipeline(tmp_path, "qwen3_5_text")
    check_parity(decoder.wrapper, Pipeline(tmp_path / "pipeline"))
    [[outputs]] = task.generate_token_ids(decoder, [task.preprocess(Request(("Hello",)))], STEP_COUNT)
    multimodal_model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    expected = multimodal_model.generate(torch.tensor([make_byte_tokenizer()("Hello").input_ids]), **GENERATE_OPTIONS)
    assert outputs["tokens"].tolist() == expected.sequences[0, -STEP_COUNT:].tolist()


def test_longrope_matches_transformers_for_rows_on_both_sides_of_original_length(get_spec):
    wrapper = load_model(get_spec("phi3"))
    assert wrapper.info.max_length == 64
    assert_matches_transformers(EagerDecoder(wrapper), get_spec("phi3"), LONGROPE_LENGTHS, RESCALE_LENGTH)


@pytest.mark.slow
def test_longrope_onnx_graph_matches_transformers(get_spec, tmp_path):
    decoder = open_cached_session(tmp_path / export_model(tmp_path, get_spec("phi3"))["file"])
    assert_matches_transformers(decoder, get_spec("phi3"), LONGROPE_LENGTHS, RESCALE_LENGTH)


def test_longrope_draft_across_original_length_gives_logits_of_plain_decoding(get_spec):
    decoder, inputs = EagerDecoder(load_model(get_spec("phi3"))), make_left_padded_batch([RESCALE_LENGTH - 3])
    forced_tokens, reply = np.arange(10, 22), []
    drafter = SimpleNamespace(
        append_token=reply.append, propose_draft=lambda count: forced_tokens[len(reply) :][:count].tolist()
    )
    speculative_decoder = SpeculativeDecoder(decoder, drafter, len(forced_tokens))

    def collect_logits(model):
        model.allocate(1, 48)
        steps = generate_tokens(model, inputs, None, len(forced_tokens), forced_tokens, rescale_length=RESCALE_LENGTH)
        return [model.logits() for _ in steps]

    np.testing.assert_allclose(collect_logits(speculative_decoder), collect_logits(decoder), atol=1e-4)
    assert speculative_decoder.step_count == 3


@pytest.mark.parametrize("uses_delta_rule", [False, True])
def test_linear_attention_over_several_chunks_equals_loop_over_tokens(uses_delta_rule):
    random, token_count = np.random.default_rng(0), 2 * CHUNK_SIZE + 5
    queries, keys = random.normal(0, 0.4, (2, token_count, 4))
    values, initial_state = random.normal(size=(token_count, 3)), random.normal(size=(4, 3))
    decays, betas = -random.exponential(0.03, (token_count, 1)), random.uniform(size=token_count)
    expected_state, expected_outputs = initial_state, []
    for query, key, value, decay, beta in zip(queries, keys, values, decays, betas):
        expected_state = np.exp(decay) * expected_state
        update = beta * (value - key @ expected_state) if uses_delta_rule else value
        expected_state = expected_state + np.outer(key, update)
        expected_outputs.append(query @ expected_state)

    *operands, beta = (torch.tensor(array).float()[None, :, None] for array in (queries, keys, values, decays, betas))
    state = torch.tensor(initial_state).float()[None, None]
    outputs, state = compute_linear_attention(*operands, beta if uses_delta_rule else None, state)
    np.testing.assert_allclose(outputs[0, :, 0], expected_outputs, atol=1e-4)
    np.testing.assert_allclose(state[0, 0], expected_state, atol=1e-4)
