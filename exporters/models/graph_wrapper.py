"""The model wrapper of an ONNX file with no checkpoint. The reference outputs come from an unoptimized session."""

import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch

from exporters.data.base import BatchGenerator, Signature
from exporters.data.built_in import CHECK
from exporters.error_messages import get_first_sentence
from exporters.models import graph_inputs, graph_inspection, signature
from exporters.models.graph_inspection import MEDIA_INPUTS, PER_TOKEN_INPUTS
from exporters.models.model_wrapper import ModelWrapper
from exporters.spec import TEXT_INPUT_NAMES, Arrays, ModelError, ModelInfo, ModelSpec, Shape

FALLBACK_VOCABULARY_SIZE = 100
"""Used when the graph's token embedding table cannot be found."""
DEFAULT_AUDIO_CONVOLUTIONS = ((400, 320),)
"""The window and stride of wav2vec2's frames, in samples."""
PASSTHROUGH_OPERATORS = ("Cast", "Reshape", "Identity", "Squeeze", "Unsqueeze", "Flatten")
"""The operators that may lie between `input_ids` and the embedding lookup."""


class GraphWrapper(ModelWrapper):
    def __init__(self, spec: ModelSpec, config: Any) -> None:
        """Load `spec.graph`. `config` is the transformers config saved with the file, or None."""
        model = graph_inspection.load_graph(Path(spec.graph))
        file_inputs = graph_inspection.get_graph_inputs(model.graph)
        text_inputs = [name for name in TEXT_INPUT_NAMES if name in file_inputs] if "input_ids" in file_inputs else []
        omitted = (*text_inputs[spec.input_count :], *(["position_ids"] if text_inputs else []))
        names = [name for name in dict.fromkeys([*text_inputs, *file_inputs]) if name not in omitted]
        info = _infer_model_info(file_inputs, text_inputs, config)
        input_signature = _infer_graph_signature(spec, file_inputs, names, config)
        graph_inputs.adapt_inputs(model, names)
        super().__init__(torch.nn.Identity(), spec, input_signature, info)
        self.model.config = config
        self.declared_inputs = {value.name: value for value in model.graph.inputs}
        self.graph_output_names = [graph_inspection.get_canonical_name(value) for value in model.graph.outputs]
        self.session = _create_unoptimized_session(model, spec)

    def make_inputs(self, shape: Shape, variant: int = 0, padded: bool = False, data: BatchGenerator = CHECK) -> Arrays:
        shape = self.info.clamp_shape(shape) if any(self.info.fixed_sizes) else shape
        standard_names = tuple(name for name in self.input_names if name in (*PER_TOKEN_INPUTS, *MEDIA_INPUTS))
        arrays = data.make_batch(replace(self.signature, names=standard_names), shape, variant, padded)
        rng = np.random.default_rng([variant, *shape])
        axis_sizes = {**shape._asdict(), graph_inputs.PAST_AXIS: 0}
        for name, value in self.declared_inputs.items():
            if name not in arrays:
                sizes = [size if isinstance(size, int) else axis_sizes[str(size)] for size in value.shape]
                values = rng.standard_normal(sizes) if value.dtype.is_floating_point() else np.zeros(sizes)
                arrays[name] = np.asarray(values, value.dtype.numpy())
        return {name: arrays[name] for name in self.input_names}

    def compute_outputs(self, inputs: Arrays) -> Arrays:
        try:
            outputs = self.session.run(None, inputs)
        except Exception as error:
            shapes = ", ".join(f"{name} {value.shape}" for name, value in inputs.items())
            raise ModelError(f"the file does not run on {shapes}: {get_first_sentence(error)}") from error
        return {name: value for name, value in zip(self.graph_output_names, outputs) if isinstance(value, np.ndarray)}

    @property
    def head_width(self) -> int:
        return self.signature.vocabulary_size


def _create_unoptimized_session(model: ir.Model, spec: ModelSpec) -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        try:
            ir.save(model, Path(directory, "model.onnx"), external_data="weights")
            return ort.InferenceSession(Path(directory, "model.onnx"), options, providers=["CPUExecutionProvider"])
        except OSError:
            raise
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot load {spec.name}: {get_first_sentence(error)}") from error


def _infer_model_info(file_inputs: dict[str, ir.Value], text_inputs: list[str], config: Any) -> ModelInfo:
    main_input = next((name for name in signature.MODALITIES if name in file_inputs), "")
    non_media_inputs = [value for name, value in file_inputs.items() if name not in MEDIA_INPUTS]
    has_dynamic_axis = any(not isinstance(size, int) for value in non_media_inputs for size in value.shape[1:])
    return ModelInfo(
        modality=signature.MODALITIES.get(main_input, "other"),
        has_sequence=bool(text_inputs) or has_dynamic_axis or "input_values" in file_inputs,
        max_length=_get_max_length(config) if text_inputs else 0,
        max_inputs=max(1, len(text_inputs)),
        parts=[],
        fixed_sizes=graph_inspection.get_fixed_sizes(file_inputs),
    )


def _get_max_length(config: Any) -> int:
    """Return the maximum sequence length. RoBERTa-style models number positions from 2 and have two extra ones."""
    limit = max(0, getattr(config, "max_position_embeddings", None) or 0)
    return limit - 2 if limit % 8 == 2 else limit


def _infer_graph_signature(
    spec: ModelSpec, file_inputs: dict[str, ir.Value], names: list[str], config: Any
) -> Signature:
    sizes = {}
    for name in file_inputs.keys() & {"pixel_values", "input_features"}:
        declared_sizes = file_inputs[name].shape[1:]
        is_fixed = all(isinstance(size, int) for size in declared_sizes)
        default_sizes = declared_sizes if is_fixed else signature.get_feature_shape(name, config, spec)
        sizes[name] = tuple(
            size if isinstance(size, int) else default for size, default in zip(declared_sizes, default_sizes)
        )
    convolutions = tuple(zip(config.conv_kernel, config.conv_stride)) if hasattr(config, "conv_kernel") else None
    return Signature(
        names=tuple(names),
        sizes=sizes,
        choice_count=0,
        vocabulary_size=(
            _count_embedding_rows(file_inputs.get("input_ids"))
            or getattr(config, "vocab_size", FALLBACK_VOCABULARY_SIZE)
        ),
        pad_token=getattr(config, "pad_token_id", None) or 0,
        start_token=getattr(config, "decoder_start_token_id", None),
        end_token=None,
        page_size=signature.MAX_PAGE_COORDINATE,
        has_normalized_boxes=False,
        convolutions=DEFAULT_AUDIO_CONVOLUTIONS if convolutions is None else convolutions,
        tokenizer=cache(partial(signature.load_tokenizer_adapter, spec)) if config else lambda: None,
    )


def _count_embedding_rows(input_ids: ir.Value | None) -> int:
    """Return the row count of the embedding table that `input_ids` indexes, or 0 if none is found."""
    for node in input_ids.consumers() if input_ids is not None else ():
        if node.op_type in ("Gather", "EmbedLayerNormalization"):
            table = node.inputs[0 if node.op_type == "Gather" else 2]
            if table.is_initializer():
                return table.const_value.shape[0]
        elif node.op_type in PASSTHROUGH_OPERATORS and (row_count := _count_embedding_rows(node.outputs[0])):
            return row_count
    return 0
