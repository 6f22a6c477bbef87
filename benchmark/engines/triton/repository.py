"""Writes an ONNX artifact as a model for Triton's onnxruntime backend."""

import hashlib
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmark.core.config import Config, Role, get_role_fields
from benchmark.core.redaction import get_unredacted
from benchmark.engines.base import Job
from exporters.cache.store import sanitize_filename
from exporters.spec import Device

MAX_QUEUE_SIZE = 1024
THREAD_COUNT_PARAMETER = "intra_op_thread_count"
# fmt: off
NAMING_FIELDS = (
    "model_name", "model_class", "adapter", "custom_layer_num", "random_weights", "revision", "component", "inputs",
    "model_source", "recipe", "optimizer", "switches", "device_id", "tf32",
)
"""The names of deployed models depend on these fields and on their order."""
# fmt: on
TRITON_TYPE_BY_ONNX_TYPE = {"FLOAT": "FP32", "FLOAT16": "FP16", "DOUBLE": "FP64", "BFLOAT16": "BF16"}


def get_served_model_name(config: Config) -> str:
    """Return the model's name on the server.

    It depends only on `config`, so that a client on another host, with other library versions, finds the model.
    """
    # An empty `adapter` is omitted, so that the names of models deployed without that field stay valid.
    field_names = [name for name in NAMING_FIELDS if name != "adapter" or config.adapter]
    values = [getattr(config, name) for name in field_names]
    values += [[name, value] for name, value in _get_graph_variant(config).items() if value]
    digest = hashlib.sha256(json.dumps(values).encode()).hexdigest()
    device = "gpu" if config.device == Device.CUDA else "cpu"
    model_name = sanitize_filename(Path(get_unredacted(config.model_name)).name)
    return f"{model_name}_{config.precision}_{device}_n{config.threads}_{digest[:8]}"


def _get_graph_variant(config: Config) -> dict[str, Any]:
    """Return what else selects the model. Each value is falsy by default, which keeps deployed names valid."""
    other_build_fields = tuple(name for name in get_role_fields(Role.BUILD) if name not in NAMING_FIELDS)
    serving = {"instances_under_load": config.instances if config.request_rate else 0}
    return config.to_dict(other_build_fields) | serving | {"packed": config.batching == "packed"}


def write_model(job: Job, repository: Path) -> None:
    """Add the model of `job` to `repository`, replacing one of the same name. A server never sees a partial model."""
    assert job.artifact
    target_directory = repository / get_served_model_name(job.config)
    repository.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=repository) as staging_directory:
        model_directory = Path(staging_directory, "new")
        graph_directory = model_directory / "1" / "model.onnx"  # A directory, as external data requires.
        graph_directory.mkdir(parents=True)
        for source_path in job.artifact.parent.glob(f"{job.artifact.name}*"):
            shutil.copyfile(
                source_path, graph_directory / ("model.onnx" if source_path == job.artifact else source_path.name)
            )
        (model_directory / "config.pbtxt").write_text(_format_model_config(job), encoding="utf-8")
        if target_directory.exists():
            target_directory.rename(Path(staging_directory, "old"))
        model_directory.rename(target_directory)


def _format_model_config(job: Job) -> str:
    import onnx  # Imported lazily: the client needs only `get_served_model_name`.

    assert job.artifact
    config, graph = job.config, onnx.load(job.artifact, load_external_data=False).graph
    max_batch_size = _get_max_batch_size(job, graph)
    format_tensor = partial(_format_tensor, omits_batch_axis=max_batch_size > 0)
    lines = [
        f'name: "{get_served_model_name(config)}"',
        'backend: "onnxruntime"',
        f"max_batch_size: {max_batch_size}",
        *(
            f"{field} {{ {format_tensor(info, onnx.TensorProto.DataType.Name(info.type.tensor_type.elem_type))} }}"
            for field, value_infos in (("input", graph.input), ("output", graph.output))
            for info in value_infos
        ),
        f'parameters {{ key: "{THREAD_COUNT_PARAMETER}" value {{ string_value: "{config.threads}" }} }}',
    ]
    if max_batch_size:  # As in `DynamicBatcher`, no request waits for a batch to fill, and the queue is bounded.
        lines.append(f"dynamic_batching {{ default_queue_policy {{ max_queue_size: {MAX_QUEUE_SIZE} }} }}")
    instance_count = config.instances if config.request_rate else 1
    if config.device == Device.CUDA:
        cuda_accelerator = f'name: "cuda" parameters {{ key: "use_tf32" value: "{int(config.tf32)}" }}'
        lines += [
            f"instance_group {{ kind: KIND_GPU count: {instance_count} gpus: {config.device_id} }}",
            f"optimization {{ execution_accelerators {{ gpu_execution_accelerator {{ {cuda_accelerator} }} }} }}",
        ]
    else:
        lines.append(f"instance_group {{ kind: KIND_CPU count: {instance_count} }}")
    return "\n".join(lines) + "\n"


def _get_max_batch_size(job: Job, graph: Any) -> int:
    """Return the largest `-b` under load, if every tensor has a dynamic batch axis. 0 disables dynamic batching."""
    shapes = [info.type.tensor_type.shape.dim for info in (*graph.input, *graph.output)]
    has_batch_axis = all(shape and not shape[0].dim_value for shape in shapes)
    return max(shape.batch_size for shape in job.shapes) if job.config.request_rate and has_batch_axis else 0


def _format_tensor(value_info: Any, element_type: str, omits_batch_axis: bool) -> str:
    sizes = [axis.dim_value or -1 for axis in value_info.type.tensor_type.shape.dim[omits_batch_axis:]]
    dims = f"dims: {sizes}" if sizes else "dims: [1] reshape { shape: [] }"
    return (
        f'name: "{value_info.name}" data_type: TYPE_{TRITON_TYPE_BY_ONNX_TYPE.get(element_type, element_type)} {dims}'
    )
