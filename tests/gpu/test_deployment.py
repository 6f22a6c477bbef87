"""Plans, datasets and tuned bundles on a real GPU."""

import numpy as np
import pytest

import benchmark
from benchmark.core.config import TOLERANCES
from exporters.models import loading
from exporters.spec import ModelSpec, Shape
from tests.support import datasets, tiny_models

pytestmark = pytest.mark.gpu


def test_plan_matches_reference_for_any_padding_and_length(run_benchmark, get_tiny_model):
    model_directory = get_tiny_model("gpt2", **tiny_models.WIDE["gpt2"])
    options = {"precision": "fp16", "input_counts": 2, "batch_sizes": 3, "sequence_lengths": 16}
    benchmark.recommend(run_benchmark(model_directory, use_gpu=True, **options), plan="plan.yaml")
    plan = benchmark.load_plan("plan.yaml")
    reference = loading.load_model(ModelSpec("m", model_directory, "", input_count=2))
    for length in (16, 13):
        inputs = reference.make_inputs(Shape(3, length))
        mask = inputs["attention_mask"]
        mask[0, :5] = mask[1, 9:] = mask[2, 3:7] = 0
        actual = plan(inputs)["last_hidden_state"][mask > 0]
        expected = reference.compute_outputs(inputs)["last_hidden_state"][mask > 0]
        assert np.linalg.norm(actual - expected) < TOLERANCES["fp16"] * np.linalg.norm(expected)


def test_dataset_instances_and_tuned_bundle_run_on_cuda(run_benchmark, get_tiny_model, working_directory, onnx_dir):
    classifier = get_tiny_model("bert", "AutoModelForSequenceClassification")
    model_directory = datasets.copy_with_tokenizer(classifier, working_directory / "classifier")
    data_path = datasets.write_table(working_directory / "rows.csv", text=datasets.make_texts(40))
    options = {"engines": ["onnxruntime", "torch"], "data": data_path, "instances": [1, 2], "batch_sizes": 4}
    frame = run_benchmark(model_directory, use_gpu=True, **options)
    assert set(frame.reason) == {""}
    benchmark.tune(models=model_directory, data=data_path, use_gpu=True, onnx_dir=onnx_dir, bundle="out")
    assert "label" in datasets.run_bundle(working_directory / "out", "aa bb")[0]
