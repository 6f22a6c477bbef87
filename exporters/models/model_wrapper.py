"""`ModelWrapper`: a loaded model as a function from named tensors to named tensors."""

import inspect
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from exporters.data.base import BatchGenerator, Signature
from exporters.data.built_in import CHECK
from exporters.models import last_token, sentence_modules
from exporters.models.model_snapshot import ModelSnapshot
from exporters.spec import PROBE_SHAPES, PROMPT_MASK, Arrays, ModelInfo, ModelSpec, Shape

CACHE_KEYWORDS = ("use_cache", "use_mems")
"""Each is passed as False if `forward` accepts it."""
MODEL_TYPES_REQUIRING_MASK = ("switch_transformers",)
"""These models create a default attention mask in eager mode, but not while they are traced."""


class ModelWrapper(torch.nn.Module):
    """The module that is measured. `forward` takes tensors in `input_names` order and returns `output_names`."""

    image_token_count = 0
    """The tokens that a row has in addition to the `sequence_length` of its shape."""

    def __init__(
        self, model: Any, spec: ModelSpec, signature: Signature, info: ModelInfo, missing_weights: Iterable[str] = ()
    ) -> None:
        super().__init__()
        self.model = model
        self.missing_weights = sorted(missing_weights)
        """The names of the weights that the checkpoint lacks, and that were randomly initialized."""
        self.spec, self.signature, self.info = spec, signature, info
        self.input_names = list(signature.names)
        parameters = inspect.signature(model.forward).parameters
        self.forward_keywords = {name: False for name in CACHE_KEYWORDS if name in parameters}
        requires_mask = getattr(getattr(model, "config", None), "model_type", "") in MODEL_TYPES_REQUIRING_MASK
        self.adds_mask = requires_mask and "input_ids" in signature.names and "attention_mask" not in signature.names
        self.head_pad_token = last_token.configure_classifier_padding(model)
        """The id that replaces each masked token, for a head that finds the last token by its id; otherwise None."""
        self.eval()

    def make_inputs(self, shape: Shape, variant: int = 0, padded: bool = False, data: BatchGenerator = CHECK) -> Arrays:
        return data.make_batch(self.signature, shape, variant, padded)

    def forward_named(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        """Run the model like `forward`, but return the outputs by name."""
        inputs = {name: tensor for name, tensor in zip(self.input_names, tensors) if name != PROMPT_MASK}
        if self.head_pad_token is not None and "attention_mask" in inputs:
            inputs["input_ids"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, self.head_pad_token)
        if self.adds_mask:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if last_token.is_end_token_classifier(self.model):
            return last_token.classify_by_end_token(self.model, **inputs, **self.forward_keywords)
        return to_named_tensors(self.model(**inputs, **self.forward_keywords))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.forward_named(*tensors).values())

    def to_tensors(self, inputs: Arrays) -> tuple[torch.Tensor, ...]:
        return tuple(torch.from_numpy(np.array(inputs[name], order="C")) for name in self.input_names)

    def compute_outputs(self, inputs: Arrays) -> Arrays:
        """Run the model on NumPy `inputs`, then restore its state, so that no call affects the result of another."""
        snapshot = ModelSnapshot(self)
        try:
            with torch.no_grad():
                return {name: value.numpy() for name, value in self.forward_named(*self.to_tensors(inputs)).items()}
        finally:
            snapshot.restore_attributes()

    @cached_property
    def dimensions(self) -> dict[str, list[int | str]]:
        """The axes of each input, then each output: the size of a static axis, or the name of a dynamic one."""
        shapes = [self.info.clamp_shape(shape) for shape in PROBE_SHAPES]
        first_run, second_run = (inputs | self.compute_outputs(inputs) for inputs in map(self.make_inputs, shapes))
        batch_sizes, lengths = zip(*shapes)
        axis_names = dict(zip((batch_sizes, tuple(size + self.image_token_count for size in lengths)), Shape._fields))
        return {
            name: [
                sizes[0] if sizes[0] == sizes[1] else axis_names.get(sizes, f"{name}_{axis}")
                for axis, sizes in enumerate(zip(first_run[name].shape, second_run[name].shape))
            ]
            for name in first_run
        }

    @property
    def config(self) -> Any:
        return self.model.config

    @property
    def padding_side(self) -> Literal["left", "right"]:
        """The side on which padding leaves the result unchanged. XLNet's heads read the last position of a row."""
        summary_type = getattr(getattr(self.model, "sequence_summary", None), "summary_type", "")
        return "left" if summary_type in ("last", "cls_index") else "right"

    @property
    def head_width(self) -> int:
        """The output size of the layer that produces vocabulary logits, or 0 if there is none."""
        has_head = hasattr(self.model, "get_output_embeddings") and self.model.get_output_embeddings() is not None
        return self.signature.vocabulary_size if has_head else 0

    @property
    def output_names(self) -> list[str]:
        return [name for name in self.dimensions if name not in self.input_names]


class SentenceTransformerWrapper(ModelWrapper):
    """A sentence-transformers model. It returns the transformer's outputs and `sentence_embedding`."""

    module_output_name = "sentence_embedding"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        directory = self.spec.requested_directory
        self.transformer_task = sentence_modules.read_transformer_task(directory, self.spec.model_class)
        self.sentence_modules = sentence_modules.load_modules(directory).eval()
        if any(map(sentence_modules.excludes_prompt, self.sentence_modules)):
            self.input_names.append(PROMPT_MASK)

    def make_inputs(self, shape: Shape, variant: int = 0, padded: bool = False, data: BatchGenerator = CHECK) -> Arrays:
        inputs = super().make_inputs(shape, variant, padded, data)
        if PROMPT_MASK in self.input_names:
            inputs[PROMPT_MASK] = np.zeros_like(inputs["input_ids"])
        return inputs

    def forward_named(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = super().forward_named(*tensors)
        return outputs | {
            self.module_output_name: self.run_modules(tensors, outputs[self.transformer_task.output_name])
        }

    def run_modules(self, tensors: tuple[torch.Tensor, ...], transformer_output: torch.Tensor) -> torch.Tensor:
        features = dict(zip(self.input_names, tensors)) | {self.transformer_task.feature_name: transformer_output}
        return sentence_modules.run_modules(self.sentence_modules, features, self.module_output_name)


class CrossEncoderWrapper(SentenceTransformerWrapper):
    """A cross-encoder with modules. Like a sequence classifier, it returns `logits`: the scores before activation."""

    module_output_name = "scores"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.transformer_task.auto_class == "AutoModelForCausalLM":
            last_token.restrict_logits_to_last_token(self.model)

    def forward_named(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": super().forward_named(*tensors)[self.module_output_name]}


def to_named_tensors(result: Any) -> dict[str, torch.Tensor]:
    """Return the tensors in a module's `result` by name. Unnamed tensors become `output_0`, `output_1` and so on."""
    if not isinstance(result, Mapping):
        result = {
            f"output_{index}": value
            for index, value in enumerate(result if isinstance(result, tuple | list) else [result])
        }
    return {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
