"""The build steps common to all engines, and `from_model`, which declares a step whose input is a model."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exporters.cache.store import BuildStep
from exporters.cache.versions import MODEL_LIBRARIES, get_versions, hash_module_source
from exporters.data.base import BatchGenerator, DataSource
from exporters.data.batching import BatchingConfig
from exporters.data.dataset import Dataset
from exporters.models.identity import hash_tokenizer_extras, require_unchanged
from exporters.models.layout import has_tokenizer
from exporters.spec import DECODE, SENTENCE_CLASSES, ModelSpec, Precision, Shape

if TYPE_CHECKING:
    from exporters.cache.metadata import (
        CalibrationMetadata,
        DatasetReferenceMetadata,
        DefaultClassMetadata,
        EngineArtifactMetadata,
        ForwardReferenceMetadata,
        GenerationReferenceMetadata,
        GraphInspectionMetadata,
        PipelineMetadata,
    )

TORCH_PRELOAD = ("exporters.models.loading",)
"""The modules to preload in a worker that loads a model."""
LOCATION_FIELDS = ("name", "directory", "adapter_directory", "stamps", "graph")
"""The `ModelSpec` fields that locate a model without identifying its contents. Cache keys exclude them."""


def from_model(
    model: ModelSpec,
    kind: str,
    builder: str,
    *arguments: Any,
    libraries: tuple[str, ...] = (),
    needs: tuple[BuildStep, ...] = (),
) -> BuildStep:
    """Return a step that calls `builder(output_directory, *needs, model, *arguments)`.

    Each of `arguments` must be a data source with a `fingerprint`, or be JSON-serializable.
    """
    if model.graph:
        libraries += ("onnxruntime", "onnx", "onnx-ir")
    if model.adapter:
        libraries += ("peft",)
    if model.model_class in SENTENCE_CLASSES:
        libraries += ("sentence-transformers",)
    key = {name: value for name, value in asdict(model).items() if name not in LOCATION_FIELDS}
    key["tokenizer"] = has_tokenizer(Path(model.directory))
    key["tokenizer_extras"] = hash_tokenizer_extras(model)
    key["arguments"] = [getattr(argument, "fingerprint", argument) for argument in arguments]
    key["builder"] = hash_module_source(builder.partition(":")[0])  # The builder may belong to a plug-in.
    key |= get_versions(*MODEL_LIBRARIES, *libraries)
    label_parts = [
        model.model_class.removeprefix("AutoModel"),
        model.component,
        model.stage,
        f"{model.layers}layers" if model.layers else "",
        "random" if model.random_weights else "",
        f"i{model.input_count}",
        str(model.fixed_shape or ""),
        kind,
    ]
    label = "_".join(filter(None, label_parts))
    verify_sources = partial(require_unchanged, model)
    step: BuildStep = BuildStep(
        model.name, label, key, builder, (model, *arguments), needs, TORCH_PRELOAD, verify_sources
    )
    return replace(step, reads_user_data=any(isinstance(argument, Dataset) for argument in arguments))


def _make_shared_step(
    model: ModelSpec, kind: str, builder: str, *arguments: Any, needs: tuple[BuildStep, ...] = ()
) -> BuildStep:
    """Return a step like `from_model`, for a builder that does not modify the loaded model."""
    return replace(from_model(model, kind, builder, *arguments, needs=needs), shares_model=True)


def make_default_class_step(
    model: ModelSpec, language_heads: tuple[str, ...] = (), generates: bool = False
) -> "BuildStep[DefaultClassMetadata]":
    """Return the step that picks the model class. With no task head, it is a matching one of `language_heads`."""
    full_model = replace(model.reference_spec, input_count=1, component="")
    builder = "exporters.models.description:build_default_class"
    return _make_shared_step(full_model, "class", builder, language_heads, generates)


def make_graph_inspection_step(name: str, graph_path: Path, file_hash: str) -> "BuildStep[GraphInspectionMetadata]":
    """Return the step that reads the inputs, outputs and precision of an ONNX file."""
    key = {"file": file_hash} | get_versions("onnx-ir")
    return BuildStep(name, "survey", key, "exporters.models.graph_inspection:inspect_graph", (graph_path,))


def make_description_step(model: ModelSpec) -> "BuildStep[dict[str, Any]]":
    """Return the step whose metadata has the fields of the model's `ModelInfo`."""
    full_model = replace(model.reference_spec, input_count=1, component="", fixed_shape=None)
    return _make_shared_step(full_model, "description", "exporters.models.description:describe_model")


def make_pipeline_step(model: ModelSpec) -> "BuildStep[PipelineMetadata]":
    """Return the step that writes the model's pipeline directory, and checks it against the model's own library."""
    full_model = replace(model.reference_spec, component="", stage="", fixed_shape=None)
    builder, generates = "exporters.pipeline_build:build_pipeline", bool(model.stage)
    libraries = ("tokenizers", "sentence-transformers")
    return replace(from_model(full_model, "pipeline", builder, generates, libraries=libraries), shares_model=True)


def make_reference_step(
    model: ModelSpec, data: BatchGenerator, shape: Shape, precision: str
) -> "BuildStep[ForwardReferenceMetadata]":
    """Return the step that builds the reference examples for `shape`.

    Rounding error varies between output vectors, so a reduced `precision` is checked on at least eight of them.
    """
    builder, min_rows = "exporters.reference:build_reference", 1 if precision == Precision.FP32 else 8
    return _make_shared_step(model.reference_spec, f"reference_{shape}", builder, data, shape, min_rows)


def make_dataset_reference_step(
    model: ModelSpec, dataset: Dataset, batching: BatchingConfig
) -> "BuildStep[DatasetReferenceMetadata]":
    reference_spec = replace(model.reference_spec, fixed_shape=None)
    builder, dependencies = "exporters.dataset_reference:build_dataset_reference", (make_pipeline_step(model),)
    return _make_shared_step(reference_spec, f"data_{batching.size}", builder, dataset, batching, needs=dependencies)


def make_generation_reference_step(
    model: ModelSpec, data: DataSource, size: Shape | BatchingConfig, new_token_count: int
) -> "BuildStep[GenerationReferenceMetadata]":
    """Return the step that builds the generation reference. A `Dataset` gives `DatasetGenerationReferenceMetadata`."""
    function_name = "build_from_dataset" if isinstance(data, Dataset) else "build_from_synthetic_data"
    builder = f"exporters.generation_reference:{function_name}"
    step = _make_shared_step(model, f"generate_{size[0]}", builder, data, size, new_token_count)
    if isinstance(data, Dataset):
        return replace(step, dependencies=(make_pipeline_step(replace(model, stage=DECODE)),))
    return step


def make_calibration_step(model: ModelSpec, data: DataSource) -> "BuildStep[CalibrationMetadata]":
    module_name = "exporters.dataset_reference" if isinstance(data, Dataset) else "exporters.reference"
    dependencies = (make_pipeline_step(model),) if isinstance(data, Dataset) else ()
    builder = f"{module_name}:build_calibration_inputs"
    return _make_shared_step(model.reference_spec, "calibration", builder, data, needs=dependencies)


def make_mix_step(model: ModelSpec, data: DataSource, target_error: float) -> "BuildStep[EngineArtifactMetadata]":
    """Return the step that searches for a mix. All engines share its artifact."""
    builder, dependencies = "exporters.torch.mixing.search:build_mix", (make_calibration_step(model, data),)
    kind = f"mix_{target_error:g}"
    return from_model(model.reference_spec, kind, builder, target_error, needs=dependencies)
