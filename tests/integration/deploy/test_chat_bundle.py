"""The bundle of a chat model, from a run with `--data` and a short `-s`. Texts are compared with transformers'."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import benchmark
from benchmark.deploy.bundle import writer
from benchmark.execution import runner
from tests.support.bundles import find_local_paths, load_predictor
from tests.support.datasets import run_bundle
from tests.support.generative_models import (
    CHAT_TEMPLATE,
    generate_expected_tokens,
    make_byte_tokenizer,
    save_generative_model,
)

NEW_TOKEN_COUNT, MAX_POSITIONS = 6, 128
PROMPTS = ["Who wrote Hamlet?", "Name a river.", "A prompt of many more tokens than the run's -s allowed.", "Hi"]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("chat") / "model"
    return save_generative_model("llama", directory, None, CHAT_TEMPLATE, max_position_embeddings=MAX_POSITIONS)


@pytest.fixture(scope="module")
def bundle_directory(model_directory, workers, onnx_dir):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(model_directory.parent)
        for module in (runner, writer):
            monkeypatch.setattr(module, "WorkerManager", lambda *_, **__: contextlib.nullcontext(workers))
        (data_path := model_directory.parent / "prompts.txt").write_text("\n".join(PROMPTS))
        options = {"sequence_lengths": 32, "batch_sizes": 2, "generate": NEW_TOKEN_COUNT, "num_threads": 1, "rounds": 1}
        frame = benchmark.run(models=str(model_directory), data=str(data_path), onnx_dir=onnx_dir, **options)
        assert frame.status[0] == "ok", frame.reason[0]
        benchmark.recommend(frame, bundle="out")
    return model_directory.parent / "out"


@pytest.fixture(scope="module")
def predictor(bundle_directory):
    return load_predictor(bundle_directory)


@pytest.fixture(scope="module")
def generate_expected(model_directory):
    """Return transformers' text for a chat, or for a text with no template."""
    tokenizer = make_byte_tokenizer(chat_template=CHAT_TEMPLATE)

    def generate_text(prompt, token_count=NEW_TOKEN_COUNT):
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        [tokens] = generate_expected_tokens(model_directory, "llama", [prompt], token_count)
        return tokenizer.decode(tokens, skip_special_tokens=True)

    return generate_text


def make_chat(text):
    return [{"role": "user", "content": text}]


def test_text_is_one_user_message_and_is_not_truncated_to_measured_length(predictor, generate_expected):
    assert predictor(PROMPTS) == [{"text": generate_expected(make_chat(prompt))} for prompt in PROMPTS]


def test_chat_and_raw_text_match_transformers(predictor, generate_expected):
    chat = [{"role": "system", "content": "Be brief."}, *make_chat(PROMPTS[0])]
    assert predictor([chat], max_new_tokens=9) == [{"text": generate_expected(chat, 9)}]
    assert predictor(PROMPTS[:1], raw=True) == [{"text": generate_expected(PROMPTS[0])}]


def test_unfinished_stream_neither_blocks_nor_is_changed_by_later_calls(predictor, generate_expected):
    stream = predictor.stream(PROMPTS[0], max_new_tokens=20)
    first_piece = next(stream)
    assert predictor(PROMPTS[1:2]) == [{"text": generate_expected(make_chat(PROMPTS[1]))}]
    remaining_text = "".join(stream)
    assert remaining_text
    assert first_piece + remaining_text == generate_expected(make_chat(PROMPTS[0]), 20)


def test_concurrent_calls_get_their_own_results(predictor):
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda prompt: predictor([prompt])[0], PROMPTS * 25))
    assert results == predictor(PROMPTS) * 25


def test_submit_takes_each_requests_options(predictor, generate_expected):
    sampling = {"temperature": 2.0, "seed": 3}
    futures = [predictor.submit(prompt) for prompt in PROMPTS]
    raw, sampled = predictor.submit(PROMPTS[0], 9, raw=True), predictor.submit(PROMPTS[0], **sampling)
    assert [future.result() for future in futures] == [{"text": generate_expected(make_chat(text))} for text in PROMPTS]
    assert raw.result() == {"text": generate_expected(PROMPTS[0], 9)}
    assert [sampled.result()] == predictor(PROMPTS[:1], **sampling)


def test_prompt_beyond_model_limit_is_reported_as_truncated(predictor):
    prompt = "x" * MAX_POSITIONS
    assert predictor([prompt])[0]["truncated"]
    with pytest.warns(UserWarning, match=r"rows\[0\] is longer than the model's input"):
        predictor.stream(prompt)


def test_command_streams_reply(bundle_directory, generate_expected):
    command = [sys.executable, "-X", "utf8", bundle_directory / "predict.py", PROMPTS[0]]
    assert subprocess.check_output(command).decode() == generate_expected(make_chat(PROMPTS[0])) + "\n"


def test_command_passes_raw_and_sampling_flags(bundle_directory, predictor):
    sampling = {"temperature": 2.0, "top_p": 0.9, "top_k": 50, "seed": 3}
    flags = [f"--{name}={value}" for name, value in sampling.items()]
    results = run_bundle(bundle_directory, "--raw", *flags, *PROMPTS[:2], encoding="utf-8")
    assert results == predictor(PROMPTS[:2], raw=True, **sampling)
    assert results != predictor(PROMPTS[:2], raw=True)


def test_bundle_has_requirements_and_no_local_paths(bundle_directory, onnx_dir):
    requirements = (bundle_directory / "requirements.txt").read_text().split()
    assert [line.partition("==")[0] for line in requirements] == ["onnxruntime", "numpy", "tokenizers", "jinja2"]
    assert json.loads((bundle_directory / "bundle.json").read_bytes())["format"] == 2
    assert find_local_paths(bundle_directory, bundle_directory.parent, onnx_dir) == []
