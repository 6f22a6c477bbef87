"""Value types that specify a model and its exported graph, and the exceptions of `exporters`."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

Arrays = dict[str, Any]
"""NumPy arrays keyed by Hugging Face input or output name."""


class Unsupported(Exception):
    """The precision, device or operator is not supported here. The message gives the reason."""


class ModelError(Exception):
    """The model cannot be found or loaded. The message gives the remedy."""


class DataError(Exception):
    """The user's data cannot be read. The message gives the location and the remedy."""


class NeedsFixedShape(Exception):
    """The model cannot be captured with dynamic shapes. Capture may succeed with `ModelSpec.fixed_shape` set."""


class _PlainStrEnum(StrEnum):
    """A `StrEnum` whose repr is that of its value, so that messages and hashed reprs never show the member's name."""

    __repr__ = str.__repr__


class Precision(_PlainStrEnum):
    """The numeric format of a model's weights and matrix products."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    INT4 = "int4"
    MIXED = "mixed"
    """A precision for each layer, chosen to meet a target error."""


class Device(_PlainStrEnum):
    """The devices that this project treats specially. A provider or a stored file can name another."""

    CPU = "cpu"
    CUDA = "cuda"
    MPS = "mps"


class Shape(NamedTuple):
    batch_size: int
    sequence_length: int
    """0 for a model with no sequence axis."""

    def __str__(self) -> str:
        return f"{self.batch_size}x{self.sequence_length}" if self.sequence_length else str(self.batch_size)


SENTENCE_TRANSFORMER = "SentenceTransformer"
"""The `model_class` of a transformer together with its sentence-transformers modules."""
CROSS_ENCODER = "CrossEncoder"
"""The `model_class` of a transformer whose sentence-transformers modules score a text pair."""
SENTENCE_CLASSES = (SENTENCE_TRANSFORMER, CROSS_ENCODER)
PROMPT_MASK = "prompt_mask"
"""The input of a model whose pooling excludes the prompt: 1 for each token of the prompt, and 0 for the others."""

GENERATION_HEADS = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq")
LANGUAGE_HEADS = (*GENERATION_HEADS, "AutoModelForMaskedLM")
TEXT_INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids")
"""`ModelSpec.input_count` selects a prefix of these."""

DECODE, ENCODE = "decode", "encode"
CONVOLUTION_STATE, RECURRENT_STATE = "conv", "recurrent"
"""The kinds of a decoder's state beside its KV cache, as in the input name `past_conv_0`."""
STATE_SPECULATION_REASON = "a rejected draft cannot be removed from this model's convolution or recurrent state"
PAST_PREFIX, PRESENT_PREFIX, CROSS_PREFIX = "past_", "present_", "cross_"
"""Tensor name prefixes: the KV cache before a step, the KV cache after it, and the encoder's keys and values."""


AS_SAVED = "as_saved"
"""The recipe of an ONNX file that was supplied in a reduced precision."""

PROBE_SHAPES = (Shape(2, 5), Shape(3, 8))
"""Running a model at both shapes reveals which of its axes are dynamic."""


@dataclass(frozen=True)
class ModelSpec:
    """Everything that determines a model's weights, inputs and outputs."""

    name: str
    directory: str
    identity: str
    """The hub revision, or a content hash of a local directory. An adapter's and its base model's are joined by +."""
    model_class: str = "AutoModel"
    layers: int = 0
    random_weights: bool = False
    trust_remote_code: bool = False
    input_count: int = 1
    component: str = ""
    """The submodule to run in isolation; empty for the full model."""
    adapter: bool = False
    """Merge the directory's PEFT adapter into the weights."""
    fixed_shape: Shape | None = None
    """Export for this shape only, because no single graph supports all shapes."""
    environment: str = ""
    """Identifies the Python environment that builds the artifacts, if it differs from the run's."""
    adapter_directory: str = ""
    """The directory of an adapter saved without its base model, which is then in `directory`.

    For any other model it is empty or equal to `directory`.
    """
    stamps: tuple[tuple[str, str], ...] = ()
    """Each local directory or ONNX file, with its `identity.compute_stamp` from when the identity was computed."""
    stage: str = ""
    """For generation, `decode` or `encode`: the function that is loaded instead of the full forward pass."""
    graph: str = ""
    """The path of the user's ONNX file. The other fields describe its checkpoint; without one, `identity` is empty."""
    graph_identity: str = ""

    @property
    def reference_spec(self) -> "ModelSpec":
        """The model that produces the reference outputs: the checkpoint, or the ONNX file if there is none."""
        return replace(self, graph="", graph_identity="") if self.identity else self

    @property
    def content_id(self) -> str:
        """The identities of the ONNX file and the checkpoint, joined by +."""
        return "+".join(filter(None, (self.graph_identity, self.identity)))

    @property
    def requested_directory(self) -> Path:
        """The directory that the user named. It contains any adapter and sentence-transformers modules."""
        return Path(self.adapter_directory or self.directory)


class HostCpu(NamedTuple):
    """The properties of a host that decide which kernel is faster."""

    name: str
    features: tuple[str, ...]
    core_count: int


@dataclass(frozen=True)
class GraphSpec:
    """Everything that determines the ONNX graph of a given model."""

    source: str = "pt"
    target: str = Device.CPU
    """`cpu`, `cuda`, or `standard` for providers that accept no ONNX Runtime contrib operators."""
    optimizer: str = "by_script"
    switches: tuple[str, ...] = ()
    precision: Precision = Precision.FP32
    recipe: str = ""
    stage: str = ""
    """A copy of `ModelSpec.stage`."""
    target_error: float = 0
    """Used only by the `mixed` precision."""
    is_packed: bool = False
    """Compute on the real tokens of a batch only."""
    host: HostCpu | None = None
    """If given, a quantized decoder gets the int8 kernel that is faster on this host."""

    @property
    def float_type(self) -> Precision:
        """The floating-point type of everything in the graph except its quantized weights."""
        if self.precision == Precision.INT4 and self.target == Device.CUDA:
            return Precision.FP16
        return self.precision if self.precision in (Precision.FP16, Precision.BF16) else Precision.FP32


class GenerationSettings(TypedDict):
    """What the decoding loop needs. The keys are stored in artifact metadata and in bundle.json."""

    start_token: int | None
    """The decoder's first input token; None for a decoder-only model."""
    first_tokens: list[int]
    """The tokens to force in the first steps."""
    end_tokens: list[int]
    most_positions: int
    """The maximum capacity of the KV cache, in tokens."""
    rescale_length: int
    """The length beyond which a row's rotary frequencies change, or 0."""


class ModelSize(NamedTuple):
    parameter_count: int = 0
    generation_parameter_count: int = 0
    """Excludes the image or audio encoder of a multimodal decoder, which generation does not run."""
    checkpoint_bytes: int = 0
    """A lower bound on the size of the weight files."""


@dataclass(frozen=True)
class ModelInfo:
    """A model's inputs and limits, inferred from the model. The field names are keys of an artifact's metadata."""

    modality: str
    """`text`, `vision` or `speech`."""
    has_sequence: bool
    max_length: int
    """0 when there is no limit."""
    max_inputs: int
    parts: list[str]
    """The submodules that `--components` measures when none is named."""
    default_inputs: int = 1
    all_inputs: int = 1
    """The input count that includes every output of the tokenizer."""
    fixed_sizes: list[int] = field(default_factory=lambda: [0, 0])
    """The static batch size and sequence length of an ONNX file; 0 for a dynamic axis."""
    seeded_weights: list[str] = field(default_factory=list)
    """The weights missing from the checkpoint, if they affect the model's result."""
    void_outputs: list[str] = field(default_factory=list)
    """The outputs of a randomly initialized pooler. Upstream times them, but their values are meaningless."""
    can_generate: bool = False
    most_positions: int = 0
    """The maximum capacity of the KV cache, in tokens."""
    id_limits: dict[str, int] = field(default_factory=dict)
    """For each input of ids, the exclusive upper bound of its values."""
    padding_side: str = "right"
    """`left` if padding on the right would change the result."""
    size: list[int] = field(default_factory=list)
    """The fields of its `ModelSize`. Empty for an ONNX file."""

    def get_example_shape(self) -> Shape:
        """Return a small shape with no dimension of size 1, which an export would make static."""
        return self.clamp_shape(Shape(2, 16))

    def clamp_shape(self, shape: Shape) -> Shape:
        """Return the supported shape that is nearest to `shape`."""
        length = min(shape.sequence_length, self.max_length or shape.sequence_length)
        fixed_batch_size, fixed_length = self.fixed_sizes
        return Shape(fixed_batch_size or shape.batch_size, (fixed_length or length) if self.has_sequence else 0)
