"""Triton model names, the model repository, and precision checks. No test contacts a server."""

from dataclasses import replace

import onnx
import pytest

pytest.importorskip("tritonclient.http")

from benchmark.core.config import Config
from benchmark.core.sweep import normalize_model_name
from benchmark.engines.base import Job
from benchmark.engines.triton.repository import get_served_model_name, write_model
from benchmark.engines.triton.runtime import Triton
from exporters.spec import Shape, Unsupported

CONFIG = Config("some/model", "triton", threads=2)


def test_served_model_name_differs_only_when_served_model_differs():
    variants = [
        {},
        {"threads": 1},
        {"precision": "int8"},
        {"device": "cuda"},
        {"inputs": 2},
        {"model_name": "my/model"},
        {"precision": "mixed", "target_error": 0.0001},
        {"precision": "mixed", "target_error": 0.05},
        {"precision": "int8", "calibration_id": "0123456789ab"},
        {"reference": "other/model"},
        {"batching": "packed"},
        {"request_rate": 10.0},
        {"request_rate": 10.0, "instances": 2},
    ]
    assert len({get_served_model_name(replace(CONFIG, **overrides)) for overrides in variants}) == len(variants)
    onnxruntime_config = replace(CONFIG, engine="onnxruntime", provider="CPUExecutionProvider")
    assert get_served_model_name(onnxruntime_config) == get_served_model_name(CONFIG)


def test_served_model_name_accepts_directory_given_with_leading_dot():
    config = replace(CONFIG, model_name=normalize_model_name("./local"))
    assert get_served_model_name(config) == get_served_model_name(replace(CONFIG, model_name="local"))


@pytest.mark.parametrize(("device", "instance_kind"), [("cpu", "KIND_CPU"), ("cuda", "KIND_GPU")])
def test_write_model_writes_valid_config_and_latest_external_data(tmp_path, device, instance_kind):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    from google.protobuf import text_format

    graph = onnx.parser.parse_model("g (int64[b, 4] x) => (float16[b, 4] y, float z) { y = Cast<to=10>(x) }")
    onnx.save(graph, tmp_path / "model.onnx")
    config = replace(CONFIG, device=device)
    for weights in ("old", "new"):
        (tmp_path / "model.onnx.data").write_text(weights)
        write_model(Job(config, None, tmp_path / "model.onnx", ("y", "z"), (), None), tmp_path / "models")
    [model_directory] = (tmp_path / "models").iterdir()
    model_config = text_format.Parse((model_directory / "config.pbtxt").read_text(), schema.ModelConfig())
    assert model_config.name == model_directory.name
    assert model_config.backend == "onnxruntime"
    tensors = [
        (tensor.name, schema.DataType.Name(tensor.data_type), tensor.dims)
        for tensor in [*model_config.input, *model_config.output]
    ]
    assert tensors == [("x", "TYPE_INT64", [-1, 4]), ("y", "TYPE_FP16", [-1, 4]), ("z", "TYPE_FP32", [1])]
    assert schema.ModelInstanceGroup.Kind.Name(model_config.instance_group[0].kind) == instance_kind
    assert (model_directory / "1" / "model.onnx" / "model.onnx.data").read_text() == "new"


@pytest.mark.parametrize(
    ("request_rate", "second_output", "max_batch_size", "instance_count", "dims"),
    [
        (100.0, "float[b] z", 16, 2, [[-1], [-1, 4], [1]]),
        (100.0, "float z", 0, 2, [[-1, -1], [-1, -1, 4], [1]]),
        (0.0, "float[b] z", 0, 1, [[-1, -1], [-1, -1, 4], [-1]]),
    ],
)
def test_model_measured_under_load_gets_its_batching(
    tmp_path, request_rate, second_output, max_batch_size, instance_count, dims
):
    """With `max_batch_size` above 0, Triton's `dims` omit the batch axis, which every tensor must have."""
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    from google.protobuf import text_format

    graph = onnx.parser.parse_model(f"g (int64[b, n] x) => (float[b, n, 4] y, {second_output}) {{ y = Identity(x) }}")
    onnx.save(graph, tmp_path / "model.onnx")
    config, shapes = replace(CONFIG, request_rate=request_rate, instances=2), (Shape(4, 0), Shape(16, 0))
    write_model(Job(config, None, tmp_path / "model.onnx", ("y", "z"), shapes, None), tmp_path / "models")
    [config_path] = tmp_path.glob("models/*/config.pbtxt")
    model_config = text_format.Parse(config_path.read_text(), schema.ModelConfig())
    assert model_config.max_batch_size == max_batch_size
    assert model_config.HasField("dynamic_batching") == bool(max_batch_size)
    assert model_config.instance_group[0].count == instance_count
    assert [tensor.dims for tensor in [*model_config.input, *model_config.output]] == dims


@pytest.mark.parametrize(
    ("precision", "supported_device", "unsupported_device"), [("bf16", "cuda", "cpu"), ("int8", "cpu", "cuda")]
)
def test_check_accepts_only_precisions_of_backend_provider(precision, supported_device, unsupported_device):
    Triton.check(Config("m", "triton", supported_device, precision, triton_url="127.0.0.1:1"))
    with pytest.raises(Unsupported, match=precision):
        Triton.check(Config("m", "triton", unsupported_device, precision, triton_url="127.0.0.1:1"))
