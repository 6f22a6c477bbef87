"""`--batching packed` on exported models. Each run's output check compares it with PyTorch."""

import json

import numpy as np
import onnxruntime as ort
import pytest

import benchmark
from benchmark.engines.onnxruntime.session import add_packing_inputs, get_packing_input_names
from tests.support import datasets
from tests.support.export_checks import assert_all_ok, count_operators
from tests.support.packed_attention import load_with_reference

CLASSIFIER = "AutoModelForSequenceClassification"
TEXTS = datasets.make_texts(11)


@pytest.fixture
def run_packed(run_benchmark, get_tiny_model, working_directory):
    """Run a tiny model, which is saved in the directory `model`, on TEXTS."""

    def run_model(architecture, model_class, model_options=None, **options):
        checkpoint = get_tiny_model(architecture, model_class, **model_options or {})
        input_names = ["input_ids", "attention_mask"]
        directory = datasets.copy_with_tokenizer(checkpoint, working_directory / "model", model_input_names=input_names)
        columns = {"question": TEXTS[::-1], "context": TEXTS} if "Question" in model_class else {"text": TEXTS}
        data_path = datasets.write_table(working_directory / "rows.csv", **columns)
        defaults = {"data": data_path, "batching": "packed", "batch_sizes": 4, "sequence_lengths": None}
        return run_benchmark(directory, **defaults | options)

    return run_model


def compute_reference_logits(model_directory):
    return np.concatenate([output.logits for output in datasets.run_transformers(model_directory, CLASSIFIER, TEXTS)])


def test_packed_rows_are_ok_and_plan_has_packed_graph(run_packed):
    frame = run_packed("bert", CLASSIFIER, engines=["onnxruntime", "torch"])
    assert list(frame.status) == ["ok", "unsupported"]
    assert "no packed graphs" in frame.reason[1]
    assert count_operators(frame.artifact[0])["Loop"] == 2
    assert frame.attention_fused[0] == 2
    benchmark.recommend(frame, plan="plan.yaml")
    [route] = benchmark.load_plan("plan.yaml").routes
    assert count_operators(route.engine.job.artifact)["Loop"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_bundle_of_packed_row_has_packed_graph_and_matches_transformers(run_packed, working_directory, engine):
    benchmark.recommend(run_packed("bert", CLASSIFIER, {"initializer_range": 0.2}, engines=engine), bundle="out")
    settings = json.loads((working_directory / "out/bundle.json").read_bytes())
    results = datasets.run_bundle(working_directory / "out", input="\n".join(TEXTS))
    expected_labels = [f"LABEL_{index}" for index in compute_reference_logits("model").argmax(1)]
    assert count_operators(working_directory / "out" / settings["engine"]["file"])["Loop"] == 2
    assert [result["label"] for result in results] == expected_labels


@pytest.mark.slow
def test_every_precision_is_ranked_with_arrival(run_packed):
    precisions = {"precision": ["fp32", "fp16", "int8", "int4", "mixed"], "target_error": 0.05}
    frame = run_packed(
        "bert",
        CLASSIFIER,
        {"hidden_size": 128},
        engines=["onnxruntime", "openvino"],
        batching=["arrival", "packed"],
        validate_onnx=True,
        **precisions,
    )
    assert_all_ok(frame[(frame.engine == "onnxruntime") | ~frame.precision.isin(["fp16", "int4"])])
    assert len(benchmark.recommend(frame)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "model_class"),
    [
        ("albert", "AutoModel"),
        ("deberta-v2", CLASSIFIER),
        ("distilbert", "AutoModelForQuestionAnswering"),
        ("electra", CLASSIFIER),
        ("llama", "AutoModel"),
        ("modernbert", CLASSIFIER),
        ("mpnet", CLASSIFIER),
        ("xlm-roberta", "AutoModelForTokenClassification"),
    ],
)
def test_architecture_matches_pytorch(run_packed, architecture, model_class):
    assert_all_ok(run_packed(architecture, model_class, engines=["onnxruntime", "openvino"]))


@pytest.mark.slow
def test_onnx_file_is_packed(run_packed, run_benchmark):
    onnx_path = run_packed("bert", CLASSIFIER, batching="arrival", optimizer_info="no_opt").artifact[0]
    options = {"data": "rows.csv", "batching": "packed", "batch_sizes": 4, "sequence_lengths": None}
    frame = run_benchmark(onnx_path, reference="model", engines=["onnxruntime", "openvino"], **options)
    assert_all_ok(frame)
    assert [count_operators(artifact)["NonZero"] for artifact in frame.artifact] == [1, 1]


@pytest.mark.slow
def test_cuda_graph_matches_transformers_with_reference_attention(run_packed):
    import transformers

    frame = run_packed("bert", CLASSIFIER, use_gpu=True, batch_sizes=0, precision=["fp32", "fp16"])
    assert set(frame.status) == {"unchecked"}
    inputs = dict(transformers.AutoTokenizer.from_pretrained("model")(TEXTS, padding=True, return_tensors="np"))
    for artifact, tolerance in zip(frame.artifact, (1e-5, 0.01), strict=True):
        assert count_operators(artifact)["PackedMultiHeadAttention"] == 2
        session = ort.InferenceSession(load_with_reference(artifact), providers=["CPUExecutionProvider"])
        [logits] = session.run(None, add_packing_inputs(inputs, get_packing_input_names(session)))
        np.testing.assert_allclose(logits, compute_reference_logits("model"), atol=tolerance)
