"""Backward compatibility with the plan (format 1) and bundle (format 1) of release 0.3.0."""

import contextlib
import json
import tarfile
import warnings

import numpy as np
import pytest

import benchmark
from benchmark.deploy.plan import deployment
from tests.support.datasets import make_texts, run_bundle, run_transformers
from tests.support.paths import RELEASE_FIXTURES

MODEL_CLASS = "AutoModelForSequenceClassification"
LABELS = ["negative", "positive"]


def extract_fixture(name, output_directory):
    with tarfile.open(RELEASE_FIXTURES / f"{name}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python before 3.11.4 has no filters.
        archive.extractall(output_directory)
    return output_directory / name


def assert_bundle_matches_transformers(bundle_directory, model_directory):
    texts = make_texts(5)
    outputs = run_transformers(model_directory, MODEL_CLASS, texts)
    for result, output in zip(run_bundle(bundle_directory, input="\n".join(texts)), outputs, strict=True):
        probabilities = output.logits[0].softmax(-1)
        assert result["label"] == LABELS[probabilities.argmax()]
        assert result["probability"] == pytest.approx(float(probabilities.max()), abs=1e-6)


@pytest.fixture
def model_directory(working_directory):
    """The checkpoint that the release measured, at the relative path that the plan names."""
    return extract_fixture("classifier", working_directory)


@pytest.fixture
def bundle_directory(working_directory):
    return extract_fixture("bundle", working_directory)


def test_released_plan_loads_and_matches_transformers(model_directory, onnx_dir, workers, monkeypatch):
    import transformers

    monkeypatch.setattr(deployment, "WorkerManager", lambda: contextlib.nullcontext(workers))
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", benchmark.PlanWarning)
        model = benchmark.load_plan(RELEASE_FIXTURES / "plan.yaml", onnx_dir=onnx_dir)
    # The CPU and library versions may differ from the plan's target, but the checkpoint ID must not.
    assert not [warning for warning in caught_warnings if "files have changed" in str(warning.message)]
    assert [str(route.choice.shape) for route in model.routes] == ["1x8", "1x16"]
    assert {route.choice.setup.config.engine for route in model.routes} == {"onnxruntime"}

    text = "ab cd ef gh ij aa"  # 8 tokens with [CLS] and [SEP].
    inputs = transformers.AutoTokenizer.from_pretrained(model_directory)(text, return_tensors="np")
    [expected] = run_transformers(model_directory, MODEL_CLASS, [text])
    np.testing.assert_allclose(model(**inputs)["logits"], expected.logits, atol=1e-6)


def test_released_bundle_matches_transformers(bundle_directory, model_directory):
    assert_bundle_matches_transformers(bundle_directory, model_directory)


def test_recommend_replaces_released_bundle(bundle_directory, model_directory, run_benchmark, run_command):
    """It measures again, because a bundle must be built on the measured hardware."""
    frame = run_benchmark("./classifier", model_class=MODEL_CLASS, input_counts=[3], record="run.jsonl")
    exit_code, _, stderr = run_command("recommend", "run.jsonl", "--bundle", bundle_directory)
    assert exit_code == 0, stderr
    settings = json.loads((bundle_directory / "bundle.json").read_text())
    assert settings["format"] == 2
    assert settings["evidence"]["chosen"]["run_id"] == frame.run_id[0]
    assert {path.name for path in bundle_directory.iterdir()} - {"__pycache__"} == {"bundle.json", *settings["files"]}
    assert_bundle_matches_transformers(bundle_directory, model_directory)
