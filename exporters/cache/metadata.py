"""The metadata that each kind of builder returns. It is stored as JSON in the artifact's manifest."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from exporters.spec import GenerationSettings


class DefaultClassMetadata(TypedDict):
    model_class: str


class GraphInspectionMetadata(TypedDict):
    """The properties of the user's ONNX file."""

    inputs: list[str]
    outputs: list[str]
    precision: str
    """The value of a `Precision`."""
    weights: list[str]
    """The names of its external data files."""
    fixed_sizes: list[int]
    """The static batch size and sequence length; 0 for a dynamic axis."""


class PipelineMetadata(TypedDict):
    task: str
    """A key of `exporters.pipeline.tasks.registry.TASKS`."""


class CalibrationMetadata(TypedDict):
    head_width: int
    """The output size of the vocabulary head, or 0 if the model has none."""
    shape: NotRequired[Sequence[int]]
    """The batch size and sequence length of synthetic inputs. Absent for the user's dataset."""


class ReferenceMetadata(TypedDict):
    """The keys that every reference has."""

    outputs: list[str]


class ForwardReferenceMetadata(ReferenceMetadata):
    vocabulary: list[str]
    """The names of the outputs that are vocabulary logits."""


class GenerationReferenceMetadata(ReferenceMetadata, GenerationSettings):
    steps: int
    """The number of decode steps in the accuracy check."""
    capacity: int
    """The KV cache capacity that the examples need, in tokens."""


class DatasetMetadata(TypedDict):
    """The keys that every reference on the user's dataset has."""

    task: str
    """The name of the pipeline's task."""
    rows: int
    """The number of rows that are scored."""
    requests: int
    """The number of requests whose windows are in the batches. For an embedder, each text of a pair is one."""
    cut: int
    """The number of rows that were truncated."""
    label_note: str
    """Why the dataset's labels are not used; empty if they are, or if it has none."""
    calls: int
    """The number of timed calls per round."""
    similarity: NotRequired[str]
    """The function by which an embedder ranks documents, as sentence-transformers names it."""


class DatasetReferenceMetadata(ForwardReferenceMetadata, DatasetMetadata):
    """A reference for one forward pass per batch of the user's dataset."""

    padding: str
    """The `padding` of its `BatchingConfig`."""


class DatasetGenerationReferenceMetadata(GenerationReferenceMetadata, DatasetMetadata):
    """A reference for generation from the user's dataset."""

    timed_batches: list[tuple[int, int]]
    """The index of each batch that may be timed, from short to long, and the token count of its fp32 reply."""


class EngineArtifactMetadata(TypedDict, total=False):
    """The keys that the benchmark reads from any artifact that an engine loads."""

    file: str
    """The path that the engine opens, relative to the artifact's directory."""
    outputs: list[str]
    """For the user's ONNX file, the outputs to check."""
    columns: dict[str, Any]
    """Values of result columns."""


class OnnxMetadata(EngineArtifactMetadata):
    max_length: int
    """The maximum sequence length; 0 when there is no limit."""
    own_experts: list[str]
    """The class names of the experts modules that have custom routing, and so cannot be quantized."""
