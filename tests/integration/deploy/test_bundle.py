"""Writing a bundle with `recommend`, and the checks of the writer and of predict.py."""

import json
import subprocess
import sys

import numpy as np
import pytest

import benchmark
from benchmark.analysis.limits import Limits
from benchmark.analysis.recommend import make_decisions
from benchmark.analysis.rows import load_rows
from benchmark.deploy.bundle.writer import write_bundle
from benchmark.grid.datasets import load_datasets
from benchmark.grid.options import build_sweep
from tests.support.bundles import find_local_paths, load_predictor
from tests.support.datasets import (
    SPECIAL_TOKENS,
    WORDS,
    copy_with_tokenizer,
    make_texts,
    run_bundle,
    run_transformers,
    write_table,
)
from tests.support.factories import make_row, save_rows


def test_recommend_reports_reason_when_no_bundle_can_be_written(run_command, working_directory):
    torch2_path = save_rows([make_row("torch2")], working_directory / "d.csv")
    exit_code, stdout, stderr = run_command("recommend", torch2_path, "--bundle", "out")
    assert exit_code == 1
    assert "it has no bundle" in stdout
    assert "no bundle is written" in stderr
    two_models_path = save_rows([make_row(), make_row(model_name="gpt2")], working_directory / "two.csv")
    _, _, stderr = run_command("recommend", two_models_path, "--bundle", "out")
    assert "name one with -m" in stderr
    _, _, stderr = run_command("recommend", two_models_path, "-m", "gpt2", "--bundle", "out")
    assert "must be built on the measured hardware" in stderr
    assert run_command("recommend", two_models_path, "--min_score", 99)[0] == 2
    assert not (working_directory / "out").exists()


@pytest.mark.parametrize("model_path", ["essay", "./essay", "essay/"])
def test_bundle_name_is_base_name_of_relative_model_directory(
    run_benchmark, get_tiny_model, working_directory, model_path
):
    copy_with_tokenizer(get_tiny_model("bert"), working_directory / "essay")
    benchmark.recommend(run_benchmark(model_path), bundle="out")
    assert json.loads((working_directory / "out/bundle.json").read_text())["name"] == "essay"


def test_bundle_has_head_and_all_inputs_and_detects_modified_files(run_benchmark, get_tiny_model, working_directory):
    bundle_directory, input_names = working_directory / "out", ["input_ids", "attention_mask"]
    model_directory = copy_with_tokenizer(
        get_tiny_model("gpt2", "AutoModelForCausalLM"), working_directory / "gpt", model_input_names=input_names
    )
    frame = run_benchmark(model_directory)
    assert frame.model_class[0] == "AutoModel"
    assert frame.inputs[0] == 1
    benchmark.recommend(frame, bundle="out")
    settings = json.loads((bundle_directory / "bundle.json").read_text())
    assert settings["model"]["inputs"] == input_names
    assert settings["engine"]["outputs"] == ["logits"]
    assert settings["built_for"]["cpu"] == frame.cpu[0]
    assert settings["evidence"]["as_bundled"]["shape"] == "1x8"
    assert find_local_paths(bundle_directory, working_directory) == []

    texts = make_texts(3)
    reference_outputs = run_transformers(model_directory, "AutoModelForCausalLM", texts)
    expected_ids = [int(output.logits[0, -1].argmax()) for output in reference_outputs]
    vocabulary = [""] * len(SPECIAL_TOKENS) + WORDS + [""] * 20
    results = run_bundle(bundle_directory, input="\n".join(texts))
    assert [result["next_token"] for result in results] == [vocabulary[token_id] for token_id in expected_ids]

    (bundle_directory / "notes.txt").write_text("user file")
    with pytest.raises(benchmark.UsageError, match=r"notes\.txt, which would be lost"):
        benchmark.recommend(frame, bundle="out")

    with np.load(bundle_directory / "check.npz") as arrays:
        np.savez(working_directory / "other.npz", **dict(arrays) | {"output/logits": -arrays["output/logits"]})
    (working_directory / "other.npz").replace(bundle_directory / "check.npz")
    process = subprocess.run([sys.executable, "out/predict.py", "ab"], capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stdout == ""
    assert f"has relative error 2 (tolerance {settings['tolerance']:g}) on this machine" in process.stderr

    config_path = working_directory / "gpt/config.json"
    config_path.write_text(config_path.read_text() + " ")
    with pytest.raises(benchmark.UsageError, match="has changed since it was measured"):
        benchmark.recommend(frame, bundle="other")


@pytest.mark.slow
def test_tensorflow_is_scored_on_dataset_and_bundled(run_benchmark, get_tiny_model, working_directory):
    checkpoint = get_tiny_model("bert", "AutoModelForQuestionAnswering")
    model_directory = copy_with_tokenizer(checkpoint, working_directory / "model")
    columns = {"question": make_texts(9, max_words=5), "context": make_texts(9, seed=1)}
    data_path = write_table(working_directory / "d.csv", **columns)
    engines = ["tensorflow", "tensorflow_xla", "torch2"]
    frame = run_benchmark(model_directory, data=data_path, engines=engines, sequence_lengths=None)
    assert list(frame.status) == ["ok"] * 3
    assert list(frame.agreement) == [1] * 3
    assert benchmark.recommend(frame, bundle="out").engine[0] == "tensorflow"
    [result] = run_bundle(working_directory / "out", "ab cd", "ef GH ij")
    assert result["answer"]
    assert result["answer"] in "ef GH ij"


@pytest.mark.parametrize(("engine", "is_timed_again"), [("openvino", True), ("torch", True), ("tensorflow", False)])
@pytest.mark.slow
def test_bundle_of_each_engine_matches_transformers_and_loads_twice(
    run_benchmark, get_tiny_model, working_directory, onnx_dir, engine, is_timed_again
):
    model_class, bundle_directory = "AutoModelForSequenceClassification", working_directory / "out"
    checkpoint = get_tiny_model("bert", model_class, initializer_range=0.2)
    model_directory = copy_with_tokenizer(checkpoint, working_directory / "model")
    benchmark.recommend(run_benchmark(model_directory, engines=engine, batch_sizes=2), bundle="out")
    evidence = json.loads((bundle_directory / "bundle.json").read_text())["evidence"]
    assert ("as_bundled" in evidence) == is_timed_again
    texts = make_texts(5)
    expected = [output.logits.softmax(-1).max() for output in run_transformers(model_directory, model_class, texts)]
    actual = [result["probability"] for result in run_bundle(bundle_directory, *texts)]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert find_local_paths(bundle_directory, working_directory, onnx_dir) == []
    script = "from out.predict import Predictor; Predictor(threads=1)(['ab']); Predictor(threads=2)(['ab'])"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("engine", "batching"), [("onnxruntime", "packed"), ("torch", "arrival")])
@pytest.mark.slow
def test_bundle_of_load_cell_states_rate_of_its_own_session(
    run_benchmark, get_tiny_model, working_directory, onnx_dir, engine, batching
):
    checkpoint, texts = get_tiny_model("bert", initializer_range=0.2), make_texts(12)
    model_directory = copy_with_tokenizer(checkpoint, working_directory / "model")
    data_path = write_table(working_directory / "d.csv", text=texts)
    options = {"batch_sizes": 4, "instances": 2, "max_batch_tokens": 48, "request_rate": 20, "test_times": 320}
    frame = run_benchmark(
        model_directory, engines=engine, data=data_path, batching=batching, sequence_lengths=None, rounds=1, **options
    )
    limits, (dataset, _) = Limits(max_p99_ms=5000), load_datasets(build_sweep({"data": data_path}))
    decisions = make_decisions(load_rows(frame), limits)
    assert decisions[0].choice, (decisions[0].reason, list(frame.reason))
    settings = write_bundle("out", decisions, limits, dataset=dataset, onnx_dir=onnx_dir)
    evidence = settings["evidence"]
    assert ("as_bundled" in evidence) == (engine == "torch")
    assert evidence["load"]["max_request_rate"] == 20
    assert evidence["load"]["median_ms"] == evidence.get("as_bundled", evidence["chosen"])["median_latency_ms"]
    assert f"the p99 was {evidence['load']['p99_ms']:.4g} ms" in (working_directory / "out/README.md").read_text()
    assert settings["batching"] == {"is_packed": batching == "packed", "max_tokens": 48, "list_max_tokens": 48}

    expected = [output.last_hidden_state[0].mean(0) for output in run_transformers(model_directory, "AutoModel", texts)]
    with load_predictor(working_directory / "out") as predictor:
        futures = list(map(predictor.submit, texts))
        for results in (predictor(texts), [future.result() for future in futures]):
            np.testing.assert_allclose([result["embedding"] for result in results], np.stack(expected), atol=1e-4)
    if engine == "torch":  # Without the requests, the load cannot be repeated through the exported program.
        assert "load" not in write_bundle("out", decisions, limits, onnx_dir=onnx_dir)["evidence"]
