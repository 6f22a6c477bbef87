"""The generation task on eager fp32, against transformers' `generate`."""

from unittest import mock

import numpy as np
import pytest

from exporters.pipeline.request import Request, RequestError
from exporters.pipeline.sampling import SamplingOptions
from tests.support.batching import generate_responses
from tests.support.generative_models import (
    CHAT_TEMPLATE,
    LOCAL_MASK_ARCHITECTURES,
    VOCABULARY_SIZE,
    generate_expected_tokens,
    make_byte_tokenizer,
    open_generation_pipeline,
    save_generative_model,
)

PROMPTS = ["user\nHello\nassistant\n", "    return x \n", "abababababababab ab", "", "é"]
EVEN_TOKENS = list(range(4, VOCABULARY_SIZE, 2))
MANY_END_TOKENS = {"eos_token_id": [2, *EVEN_TOKENS]}
FLAT_STEP_COSTS = dict.fromkeys([1, 2, 3, 4, 6], 1.0)
LOGIT_RULES = {
    "several_end_tokens": MANY_END_TOKENS,
    "min_length": MANY_END_TOKENS | {"min_length": 18},
    "min_new_tokens": MANY_END_TOKENS | {"min_new_tokens": 5, "min_length": 30},
    "repetition_penalty": {"repetition_penalty": 3.0, "suppress_tokens": EVEN_TOKENS},
    "repetition_reward": {"repetition_penalty": 0.5},
    "encoder_repetition_penalty": {"encoder_repetition_penalty": 3.0},
    "ngrams": {"no_repeat_ngram_size": 2, "encoder_no_repeat_ngram_size": 2, "repetition_penalty": 0.1},
    "unigrams": {"no_repeat_ngram_size": 1, "repetition_penalty": 0.1},
    "forced_tokens": {"forced_bos_token_id": 7, "forced_eos_token_id": 2, "begin_suppress_tokens": EVEN_TOKENS},
    "biases": {"sequence_bias": [[[9], 20.0], [[9, 11], 40.0]], "bad_words_ids": [[11, 9], [2], [12]]},
    "length_decay": {"eos_token_id": [2, 5, 8], "exponential_decay_length_penalty": [2, 2.0]},
    "stop_strings": {"sequence_bias": [[[67], 20.0], [[67, 67, 68], 40.0]], "stop_strings": ["aba", "zz"]},
}


def make_requests(texts, **fields):
    return [Request((text,), **fields) for text in texts]


def generate_actual_tokens(task, decoder, requests, max_new_tokens):
    encoded_requests = [task.preprocess(request, max_new_tokens) for request in requests]
    outputs = task.generate_token_ids(decoder, encoded_requests, max_new_tokens, batch_size=4)
    return [window_outputs["tokens"].tolist() for [window_outputs] in outputs]


def generate_speculative_tokens(task, decoder, requests, max_new_tokens):
    with mock.patch.object(task, "step_costs", FLAT_STEP_COSTS):
        return [generate_actual_tokens(task, decoder, [request], max_new_tokens)[0] for request in requests]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    directory = save_generative_model("llama", tmp_path_factory.mktemp("chat"), chat_template=CHAT_TEMPLATE)
    return directory, *open_generation_pipeline(directory, "llama")


@pytest.mark.parametrize(
    ("architecture", "rules"),
    [
        *(("llama", rules) for rules in LOGIT_RULES),
        *(("bart", rules) for rules in ("min_length", "encoder_repetition_penalty", "ngrams", "forced_tokens")),
    ],
)
def test_batch_under_generation_config_equals_generate_on_each_row(tmp_path, architecture, rules):
    directory = save_generative_model(architecture, tmp_path, LOGIT_RULES[rules])
    task, decoder = open_generation_pipeline(directory, architecture)
    expected = generate_expected_tokens(directory, architecture, PROMPTS, 10)
    assert generate_actual_tokens(task, decoder, make_requests(PROMPTS), 10) == expected
    assert generate_speculative_tokens(task, decoder, make_requests(PROMPTS), 10) == expected


def test_start_token_of_generation_config_overrides_model_config(tmp_path):
    directory = save_generative_model("bart", tmp_path, {"decoder_start_token_id": 70}, decoder_start_token_id=1)
    task, decoder = open_generation_pipeline(directory, "bart")
    assert task.start_token == 70
    expected = generate_expected_tokens(directory, "bart", PROMPTS, 6)
    assert generate_actual_tokens(task, decoder, make_requests(PROMPTS), 6) == expected


@pytest.mark.parametrize("architecture", LOCAL_MASK_ARCHITECTURES)
def test_prompt_longer_than_local_mask_equals_generate(tmp_path, architecture):
    directory = save_generative_model(architecture, tmp_path)
    prompts = ["The quick brown fox jumps over the lazy dog", "The quick"]
    task, decoder = open_generation_pipeline(directory, architecture)
    expected = generate_expected_tokens(directory, architecture, prompts, 14)
    assert generate_actual_tokens(task, decoder, make_requests(prompts), 14) == expected
    with mock.patch.object(decoder, "verify_tokens", wraps=decoder.verify_tokens) as verify_tokens:
        assert generate_speculative_tokens(task, decoder, make_requests(prompts), 14) == expected
    assert verify_tokens.called


def test_speculation_does_not_change_sampled_tokens(chat_model):
    _, task, decoder = chat_model
    sampling, [request] = SamplingOptions(temperature=0.1, seed=3), make_requests(["abababab"])
    expected = list(task.stream(decoder, request, 30, sampling))
    with (
        mock.patch.object(task, "step_costs", FLAT_STEP_COSTS),
        mock.patch.object(decoder, "verify_tokens", wraps=decoder.verify_tokens) as verify_tokens,
    ):
        assert list(task.stream(decoder, request, 30, sampling)) == expected
    assert verify_tokens.called


def test_text_is_one_user_message_and_raw_text_is_unchanged(chat_model):
    directory, task, decoder = chat_model
    tokenizer = make_byte_tokenizer(chat_template=CHAT_TEMPLATE)
    chats = [
        [{"role": "user", "content": " Hi\n"}],
        [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}],
    ]
    prompts = [*tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids, " Hi\n"]
    expected = tokenizer.decode(generate_expected_tokens(directory, "llama", prompts, 8), skip_special_tokens=True)
    requests = [Request((" Hi\n",)), Request(messages=tuple(chats[1])), Request((" Hi\n",), raw=True)]
    assert generate_responses(task, decoder, requests, 8, batch_size=2) == [{"text": text} for text in expected]


def test_prompt_that_fits_is_kept_whole_and_does_not_shorten_its_batch(chat_model):
    directory, task, decoder = chat_model
    actual = generate_actual_tokens(task, decoder, make_requests(["a" * 60, "b"], raw=True), 8)
    assert actual[:1] == generate_expected_tokens(directory, "llama", ["a" * 60], 3)
    assert actual[1:] == generate_expected_tokens(directory, "llama", ["b"], 8)


def test_prompt_beyond_model_limit_loses_its_start_and_reports_truncation(chat_model):
    directory, task, decoder = chat_model
    text = "The quick brown fox. " * 9
    [expected] = generate_expected_tokens(directory, "llama", [text[-55:]], 8)
    expected_text = make_byte_tokenizer().decode(expected, skip_special_tokens=True)
    assert generate_responses(task, decoder, make_requests([text], raw=True), 8) == [
        {"text": expected_text, "truncated": True}
    ]


def test_logits_are_fetched_only_when_a_rule_changes_the_argmax(tmp_path):
    directory = save_generative_model("llama", tmp_path)
    task, decoder = open_generation_pipeline(directory, "llama")
    with mock.patch.object(decoder, "logits", wraps=decoder.logits) as fetch_logits:
        [tokens] = generate_actual_tokens(task, decoder, make_requests(["Hello"]), 6)
        assert fetch_logits.call_count == 0
        task.task_settings["rules"]["suppress_tokens"] = tokens[-1:]
        generate_actual_tokens(task, decoder, make_requests(["Hello"] * 3), tokens.index(tokens[-1]) + 1)
        assert fetch_logits.call_count == 1


def test_stream_yields_whole_characters_as_their_last_byte_arrives(chat_model):
    _, task, _ = chat_model
    decoder = mock.Mock()
    decoder.advance.side_effect = np.array([*make_byte_tokenizer()("aé 你😀").input_ids[1:], 2])[:, None]
    assert list(task.stream(decoder, Request(("Hi",)), 30)) == ["a", "é", " ", "你", "😀"]


def test_seeded_sample_is_independent_of_batch_and_equals_stream(chat_model):
    _, task, decoder = chat_model
    sampling, requests = SamplingOptions(temperature=1.5, top_k=40, seed=3), make_requests(["Hi", "Hello there"])
    responses = generate_responses(task, decoder, requests, 12, 2, sampling)
    assert [{"text": "".join(task.stream(decoder, request, 12, sampling))} for request in requests] == responses
    assert (
        generate_responses(task, decoder, requests, 12, 2, SamplingOptions(temperature=1.5, top_k=40, seed=4))
        != responses
    )


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.7, 0, 1.0), (1.3, 5, 1.0), (1, 0, 0.6), (2, 20, 0.5)])
def test_sampling_probabilities_equal_transformers_warpers(temperature, top_k, top_p):
    import torch
    import transformers

    logits = np.random.default_rng(0).normal(0, 2, 100).astype(np.float32)
    scores = transformers.TemperatureLogitsWarper(float(temperature))(None, torch.tensor(logits[None]))
    scores = transformers.TopPLogitsWarper(top_p)(None, transformers.TopKLogitsWarper(top_k or 100)(None, scores))
    actual = SamplingOptions(temperature, top_p, top_k).compute_probabilities(logits)
    np.testing.assert_allclose(actual, scores.softmax(-1)[0], rtol=1e-4)


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"temperature": np.nan}, {"top_p": 0}, {"top_k": 1.5}, {"seed": -1}, {"top_k": 5}]
)
def test_invalid_sampling_option_is_named_in_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SamplingOptions(**options)


def test_invalid_request_error_names_row_and_cause(tmp_path):
    task, decoder = open_generation_pipeline(save_generative_model("llama", tmp_path), "llama")
    with pytest.raises(RequestError, match=r"rows\[1\] is a chat, and this model has no chat template"):
        generate_responses(task, decoder, [Request(("a",)), Request(messages=({"role": "user", "content": "a"},))], 2)
    with pytest.raises(RequestError, match=r"rows\[0\] is a pair"):
        generate_responses(task, decoder, [Request(("a", "b"))], 2)
    with pytest.raises(ValueError, match="max_new_tokens is 0"):
        generate_responses(task, decoder, [Request(("a",))], 0)


def test_adapter_keeps_generation_config_of_base_model(tmp_path):
    import peft
    import transformers

    from exporters.models.generation_settings import get_task_settings
    from exporters.models.loading import load_model
    from exporters.spec import ModelSpec

    base_directory = save_generative_model("llama", tmp_path / "base", {"eos_token_id": [2, 9], "min_length": 4})
    base_model = transformers.AutoModelForCausalLM.from_pretrained(base_directory)
    peft.get_peft_model(base_model, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path / "adapter")
    adapter_fields = {"adapter": True, "adapter_directory": str(tmp_path / "adapter")}
    spec = ModelSpec("tiny", str(base_directory), "identity", "AutoModelForCausalLM", **adapter_fields)
    settings = get_task_settings(load_model(spec))
    assert settings["end_tokens"] == [2, 9]
    assert settings["rules"] == {"min_length": 4}
