"""`-p mixed`, int8 embedding tables, and shared weights."""

import json
from pathlib import Path

import onnx
import pytest

import benchmark
from benchmark.core.config import Config
from exporters.precision import mix
from tests.support import tiny_models
from tests.support.altered_models import save_altered_model
from tests.support.export_checks import load_graph
from tests.support.history_factory import make_night


def list_initializers(artifact_path):
    """Return the data type name and the shape of every initializer."""
    tensors = load_graph(artifact_path).initializer
    return [(onnx.TensorProto.DataType.Name(tensor.data_type), tuple(tensor.dims)) for tensor in tensors]


def add_activation_outliers(model):
    """Make some input channels of one layer large in a few tokens, which smoothing cannot remove."""
    model.encoder.layer[0].intermediate.dense.weight[::64] *= 30


def add_embedding_outlier(model):
    """Make channel 0 determine each row's quantization step, though the others matter equally after normalization."""
    model.embeddings.word_embeddings.weight[:, 0] = 40
    model.embeddings.position_embeddings.weight[:, 0] = -40


def test_mix_is_shared_by_all_engines_and_meets_target_on_held_out_inputs(
    run_command, get_tiny_model, onnx_dir, working_directory
):
    source = get_tiny_model("bert", **tiny_models.WIDE["bert"])
    model_directory = save_altered_model(source, working_directory / "outliers", add_activation_outliers)
    flags = "-e onnxruntime openvino torch torchscript -p int8 mixed --target_error 0.012 -s 32 -t 2 -n 1"
    exit_code, stdout, stderr = run_command("-m", model_directory, *flags.split(), "--onnx_dir", onnx_dir)
    frame = benchmark.load("csv")
    int8_rows, mixed_rows = (frame[frame.precision == precision] for precision in ("int8", "mixed"))
    assert exit_code == 0, stdout
    assert stderr.count("building i1_mix_") == 1, stdout
    assert mixed_rows.mix.nunique() == 1, stdout
    assert mixed_rows.relative_error.min() > 0.002
    assert mixed_rows.relative_error.max() <= 0.012
    assert int8_rows.relative_error.min() > 0.012
    assert f"mixed: within 0.012: {mixed_rows.mix.iloc[0]}" in stdout

    artifact_path = Path(mixed_rows.artifact.iloc[0])
    layers = json.loads(artifact_path.with_name(mix.MIX_FILE).read_bytes())["layers"]
    formats = [layer["form"] for layer in layers]
    assert {mix.ROTATED_FORMAT, mix.FP32_FORMAT} <= set(formats)
    int8_count = sum(data_type == "INT8" for data_type, _ in list_initializers(artifact_path))
    assert int8_count == len(formats) - formats.count(mix.FP32_FORMAT)


def test_mixed_falls_back_to_fp32_for_unreachable_target_and_rejects_unsupported_uses(run_benchmark, get_tiny_model):
    [row] = run_benchmark(get_tiny_model("bert"), precision="mixed", target_error=0.0001).itertuples()
    assert row.status == "ok"
    assert "(100% of the work)" in row.mix
    [row] = run_benchmark(get_tiny_model("mixtral"), engines="torch", precision="mixed").itertuples()
    assert row.status == "unsupported"
    assert "mixture of experts" in row.reason
    with pytest.raises(benchmark.UsageError, match="needs -p mixed"):
        run_benchmark(get_tiny_model("bert"), target_error=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "t5", "bart", "llama", "albert", "vit", "whisper", "wav2vec2"])
def test_mixed_is_ok_for_other_architectures(run_benchmark, get_tiny_model, architecture):
    engines = ["onnxruntime", "openvino", "torch"]
    frame = run_benchmark(get_tiny_model(architecture), engines=engines, precision="mixed", target_error=0.01)
    assert frame.reason.tolist() == [""] * 3


def test_embedding_table_is_quantized_only_when_outputs_stay_accurate(run_benchmark, get_tiny_model, working_directory):
    def get_table_types(artifact_path):
        return [data_type for data_type, shape in list_initializers(artifact_path) if shape == (2000, 32)]

    model_directory = get_tiny_model("bert", vocab_size=2000)
    frame = run_benchmark(model_directory, engines=["onnxruntime", "openvino"], precision="int8", input_counts=3)
    outlier_directory = save_altered_model(model_directory, working_directory / "outlier", add_embedding_outlier)
    [outlier_row] = run_benchmark(outlier_directory, precision="int8").itertuples()
    assert set(frame.status) == {"ok"}
    assert outlier_row.status == "ok"
    for artifact_path in frame.artifact:
        assert get_table_types(artifact_path) == ["INT8"]
    assert get_table_types(outlier_row.artifact) == ["FLOAT"]


def test_shared_weights_are_stored_once(run_benchmark, get_tiny_model):
    frame = run_benchmark(get_tiny_model("albert", **tiny_models.WIDE["bert"]), precision=["fp32", "int8"])
    assert frame.reason.tolist() == ["", ""]
    for artifact_path in frame.artifact:
        shapes = [shape for _, shape in list_initializers(artifact_path)]
        assert shapes.count((128, 256)) == 1
        assert shapes.count((256, 128)) == 1
        assert shapes.count((128, 384)) <= 1


def test_compare_reports_lost_fusion_but_not_skipped_slow_fusion(run_benchmark, get_tiny_model):
    candidate = run_benchmark(get_tiny_model("bert"), fuse_all=False).iloc[0]
    baseline = run_benchmark(get_tiny_model("bert"), fuse_all=True).iloc[0]
    assert baseline.fused_operators - candidate.fused_operators == 4
    assert candidate.fusions_left_out == 4

    def has_regression(**fusion_counts):
        baseline_night = make_night(0, configs=[Config("m", "onnxruntime")], fused_operators=baseline.fused_operators)
        candidate_night = make_night(1, configs=[Config("m", "onnxruntime")], **fusion_counts)
        return benchmark.compare(baseline_night, candidate_night).regression.any()

    assert not has_regression(fused_operators=candidate.fused_operators, fusions_left_out=4)
    assert has_regression(fused_operators=candidate.fused_operators - 1, fusions_left_out=4)


def test_error_margin_grows_with_variance_and_shrinks_with_sample_size():
    import torch

    from exporters.torch.mixing.error_evaluator import _compute_margin

    low_variance = torch.tensor([[1.0], [1.1], [0.9], [1.0]])
    high_variance = torch.tensor([[0.1], [3.0], [0.2], [1.0]])
    assert _compute_margin([low_variance]) == pytest.approx(0.163, abs=0.001)
    assert _compute_margin([high_variance]) == 1
    assert _compute_margin([high_variance] * 4) == 0.5
    assert _compute_margin([low_variance[:1]]) == 2
    assert _compute_margin([torch.zeros(4, 3)]) == 0
