"""The model wrappers for the two stages of generation: the encoder, and one decoder step."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from exporters.data.base import BatchGenerator
from exporters.data.built_in import CHECK
from exporters.error_messages import get_first_sentence
from exporters.generation import attention, llama4, longrope, stateful_layers
from exporters.generation.attention import AttentionConfig, DecodeStep, LocalMask
from exporters.generation.operators import FunctionalStep
from exporters.generation.state import ProbeState
from exporters.generation.step_forwarding import forward_step_argument
from exporters.models.generation_settings import get_decoder_start_token, get_max_positions
from exporters.models.model_wrapper import ModelWrapper
from exporters.spec import CROSS_PREFIX, PAST_PREFIX, PRESENT_PREFIX, Arrays, Shape, Unsupported

EXTRA_CAPACITY = 3
"""Added to the KV cache of synthetic inputs, so that an export treats capacity and length as different axes."""
MAX_PROBE_LOGIT_COUNT = 6
"""Synthetic inputs request the logits of up to this many tokens, so that an export makes their count a dynamic axis."""
PROBE_LENGTH = 5
KV_NAMES = ("key", "value")
STEP_INPUT_NAMES = ("input_ids", "position_ids", "lengths", "span", "logit_indices")


class DecoderWrapper(ModelWrapper):
    """One decoder step. It takes new tokens and the `past_*` tensors, and returns the logits at `logit_indices`.

    The first axis of `logits` and `next_ids` has one element for each element of `logit_indices`.
    """

    step_class: type[DecodeStep] = FunctionalStep

    def __init__(self, full_model: ModelWrapper) -> None:
        info = replace(full_model.info, has_sequence=True, max_length=get_max_positions(full_model))
        super().__init__(full_model.model, full_model.spec, full_model.signature, info, full_model.missing_weights)
        self.start_token = get_decoder_start_token(full_model)
        self.prompt_names = [name for name in full_model.input_names if name in ("input_ids", "attention_mask")]
        if full_model.info.modality != "text":
            self.prompt_names = full_model.input_names[:1]
        self.cache_keyword = (
            "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        )
        self.current_step: DecodeStep | None = None
        """The step in progress, or None between calls."""
        self.cross_attention_flags: tuple[bool, ...] = ()
        probe_inputs = full_model.make_inputs(full_model.info.clamp_shape(Shape(1, PROBE_LENGTH)))
        expected_logits = full_model.compute_outputs(probe_inputs)["logits"]
        self._patch_model()
        try:
            self._detect_cache_layout(probe_inputs)
            self._require_matching_logits(probe_inputs, expected_logits)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise Unsupported(
                f"{self.config.model_type} is not timed on generation: "
                f"its attention does not support a static KV cache ({get_first_sentence(error)})"
            ) from error

    def _patch_model(self) -> None:
        attention.install_cached_attention(self.model.get_decoder() if self.has_encoder else self.model)
        llama4.patch_position_encodings(self.model)
        layers = stateful_layers.find_stateful_layers(self.model)
        stateful_layers.install_step_state(layers)
        forward_step_argument(self.model, [*layers, *longrope.patch_rotary_embedding(self.model)])
        self.model.get_output_embeddings().register_forward_pre_hook(self._select_tokens)
        for module in self.model.modules():
            # Within `get_max_positions`, only `longrope` rescales the frequencies, and it is patched above.
            if rope_type := getattr(module, "rope_type", None):
                module.rope_type = dict.fromkeys(rope_type, "default") if isinstance(rope_type, dict) else "default"
            if self.has_encoder and getattr(module, "has_relative_attention_bias", False) and module.is_decoder:
                module.compute_bias = partial(self._compute_position_bias, module)

    def _compute_position_bias(self, module: Any, query_length: int, key_length: int, **options: Any) -> Tensor:
        """Compute the bias for the KV cache's full capacity. T5 would size it for the new tokens only."""
        key_length = self.current_step.cache[0].shape[2] if self.current_step else key_length
        return type(module).compute_bias(module, query_length, key_length, **options)

    def _select_tokens(self, _: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Reduce the input of the language-model head to the tokens at `logit_indices` (a forward pre-hook)."""
        [hidden_states] = arguments
        if self.current_step is None or (indices := self.current_step.logit_indices) is None:
            return arguments
        channel_count = hidden_states.shape[2]
        selected = hidden_states.gather(1, indices[:, :, None].expand(-1, -1, channel_count))
        return (selected.reshape(-1, 1, channel_count),)

    @property
    def has_encoder(self) -> bool:
        return self.start_token is not None

    def _detect_cache_layout(self, probe_inputs: Arrays) -> None:
        with attention.report_local_masks():
            probe = self.probe_attention([torch.from_numpy(probe_inputs[name]) for name in self.prompt_names])
        if not probe.self_key_values and not probe.state.shapes:
            raise ValueError("it has a custom attention implementation")
        self.cross_attention_flags = tuple(probe.recorded_flags)
        self.local_masks = tuple(probe.recorded_masks)
        self.cache_sizes = [(tensor.shape[1], tensor.shape[3]) for tensor in probe.self_key_values]
        """The head count and head size of each tensor in the KV cache."""
        self.cache_names = _make_cache_names(PAST_PREFIX, len(probe.self_key_values))
        self.state_shapes = {f"{PAST_PREFIX}{name}": shape for name, shape in probe.state.shapes.items()}
        """The shape of each convolution or recurrent state tensor without its row axis, by input name."""
        self.past_names = [*self.cache_names, *self.state_shapes]
        self.cross_names = _make_cache_names(CROSS_PREFIX, len(probe.cross_key_values))
        is_masked = self.has_encoder and "attention_mask" in self.prompt_names
        encoder_names = [*self.cross_names, *(["encoder_lengths"] if is_masked else [])]
        self.input_names = [*STEP_INPUT_NAMES, *self.past_names, *encoder_names]

    def probe_attention(self, prompt: Sequence[Tensor]) -> "ProbeStep":
        """Run any encoder on `prompt` and the decoder on one token, recording each layer's keys and values."""
        tokens = prompt[0][:, :1]
        keywords: dict[str, Any] = {}
        if self.has_encoder:
            encoder_states = self.model.get_encoder()(**dict(zip(self.prompt_names, prompt))).last_hidden_state
            tokens = torch.full((encoder_states.shape[0], 1), self.start_token, device=encoder_states.device)
            keywords = {"encoder_hidden_states": encoder_states}
        probe = ProbeStep(tokens, tokens, (), cross_attention_flags=self.cross_attention_flags)
        probe.state = ProbeState(tokens)
        decoder = self.model.get_decoder() if self.has_encoder else self.model
        decoder(input_ids=tokens, use_cache=False, step=probe, **keywords)
        return probe

    def _require_matching_logits(self, probe_inputs: Arrays, expected_logits: Any) -> None:
        """Check a cached step against a full forward pass. It fails for a layer whose state is not carried."""
        tokens = probe_inputs["decoder_input_ids" if self.has_encoder else "input_ids"]
        inputs = self.make_step_inputs(probe_inputs, tokens[:, :-1])
        cache = list(self.compute_outputs(inputs).values())[2:]
        inputs |= {
            **dict(zip(self.past_names, cache)),
            "input_ids": tokens[:, -1:],
            "position_ids": inputs["position_ids"][:, -1:] + 1,
            "lengths": inputs["lengths"] + 1,
            "logit_indices": np.zeros((len(tokens), 1), np.int64),
        }
        actual_logits = self.compute_outputs(inputs)["logits"]
        if not np.linalg.norm(actual_logits - expected_logits[:, -1]) <= 1e-3 * np.linalg.norm(expected_logits[:, -1]):
            raise ValueError("the logits of a cached step differ from those of a full forward pass")

    def make_inputs(self, shape: Shape, variant: int = 0, padded: bool = False, data: BatchGenerator = CHECK) -> Arrays:
        """Return the inputs of a prefill step, with an empty KV cache."""
        prompt = data.make_batch(self.signature, shape, variant)
        # The encoder's input gets a different length, so that an export does not merge the two sequence axes.
        if self.has_encoder and "input_ids" in prompt:
            longer_prompt = data.make_batch(self.signature, Shape(shape.batch_size, shape.sequence_length + 1), variant)
            prompt |= {name: longer_prompt[name][:, -self.info.max_length :] for name in self.prompt_names}
        return self.make_step_inputs(prompt, prompt["decoder_input_ids" if self.has_encoder else "input_ids"])

    def make_step_inputs(self, prompt: Arrays, tokens: Any) -> Arrays:
        row_count, length = tokens.shape
        logit_count = max(1, min(length - 1, MAX_PROBE_LOGIT_COUNT))
        arrays = {
            "input_ids": tokens,
            "position_ids": np.tile(np.arange(length), (row_count, 1)),
            "lengths": np.full(row_count, length, np.int32),
            "span": np.array([length], np.int32),
            "logit_indices": np.tile(np.arange(length - logit_count, length), (row_count, 1)),
        }
        for name, (head_count, head_size) in zip(self.cache_names, self.cache_sizes):
            arrays[name] = np.zeros((row_count, head_count, length + EXTRA_CAPACITY, head_size), np.float32)
        arrays |= {name: np.zeros((row_count, *shape), np.float32) for name, shape in self.state_shapes.items()}
        if self.has_encoder:
            with torch.no_grad():
                probe = self.probe_attention([torch.from_numpy(np.array(prompt[name])) for name in self.prompt_names])
            arrays |= {
                name: tensor.contiguous().numpy() for name, tensor in zip(self.cross_names, probe.cross_key_values)
            }
        if "encoder_lengths" in self.input_names:
            arrays["encoder_lengths"] = prompt["attention_mask"].sum(1, dtype=np.int32)
        return arrays

    def forward_named(self, *tensors: Tensor) -> dict[str, Tensor]:
        tokens, positions, lengths, span, logit_indices, *past = tensors
        cache_count, past_count = len(self.cache_names), len(self.past_names)
        state = self.step_class.state_class(past[cache_count:past_count], positions, lengths)
        self.current_step = step = self.step_class(
            positions,
            lengths,
            cache=past[:cache_count],
            cross_cache=past[past_count : past_count + len(self.cross_names)],
            cross_lengths=past[-1] if "encoder_lengths" in self.input_names else None,
            cross_attention_flags=self.cross_attention_flags,
            span=span,
            local_masks=self.local_masks,
            logit_indices=logit_indices,
            state=state,
        )
        logits = self.run_model(tokens, step)[:, 0]
        self.current_step = None
        present_names = [name.replace(PAST_PREFIX, PRESENT_PREFIX) for name in self.past_names]
        present = zip(present_names, [*step.present, *state.present] if isinstance(step, FunctionalStep) else ())
        return {"logits": logits, "next_ids": logits.argmax(-1), **dict(present)}

    def run_model(self, tokens: Tensor, step: DecodeStep) -> Tensor:
        if not self.has_encoder:
            return self.model(input_ids=tokens, position_ids=step.positions, use_cache=False, step=step).logits
        keywords = {self.cache_keyword: _StubEncoderDecoderCache(step), "use_cache": True, "step": step}
        return self.model(decoder_input_ids=tokens, encoder_outputs=(step.cross_cache[0][:, 0],), **keywords).logits


class EncoderWrapper(ModelWrapper):
    """The encoder stage. It returns the cross-attention keys and values of every decoder layer."""

    def __init__(self, decoder: DecoderWrapper) -> None:
        signature = replace(decoder.signature, names=tuple(decoder.prompt_names))
        info = replace(decoder.info, has_sequence=decoder.info.modality == "text")
        super().__init__(decoder.model, decoder.spec, signature, info, decoder.missing_weights)
        self.probe_attention, self.cross_names = decoder.probe_attention, decoder.cross_names

    def forward_named(self, *tensors: Tensor) -> dict[str, Tensor]:
        return {
            name: tensor.contiguous()
            for name, tensor in zip(self.cross_names, self.probe_attention(tensors).cross_key_values)
        }

    @property
    def head_width(self) -> int:
        return 0


@dataclass
class ProbeStep(DecodeStep):
    """A step that records each attention layer's keys and values, and returns zeros instead of attending."""

    state: Any = None
    self_key_values: list[Tensor] = field(default_factory=list)
    cross_key_values: list[Tensor] = field(default_factory=list)
    recorded_flags: list[bool] = field(default_factory=list)
    """For each recorded call, whether it was cross-attention."""
    recorded_masks: list[LocalMask] = field(default_factory=list)

    def run_attention(self, query: Tensor, key: Tensor, value: Tensor, config: AttentionConfig) -> Tensor:
        is_cross = (
            self.cross_attention_flags[len(self.recorded_flags)] if self.cross_attention_flags else key.shape[2] > 1
        )
        self.recorded_flags.append(is_cross)
        self.recorded_masks.append(config.local_mask)
        (self.cross_key_values if is_cross else self.self_key_values).extend([key, value])
        return query.new_zeros(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


class _StubEncoderDecoderCache(EncoderDecoderCache):
    """Gives a transformers encoder-decoder its position, and marks its cross-attention projections as cached."""

    def __init__(self, step: DecodeStep) -> None:
        self.self_attention_cache = self.cross_attention_cache = _PassThroughCache(step)
        self.is_updated = dict.fromkeys(range(len(step.cross_cache) // 2), True)

    def get_seq_length(self, *_: Any, **__: Any) -> Tensor:
        return self.self_attention_cache.position


class _CacheLayer(NamedTuple):
    keys: Tensor
    values: Tensor


class _PassThroughCache(DynamicCache):
    is_sliding = is_linear = is_dummy = ()

    def __init__(self, step: DecodeStep) -> None:
        self.position = step.positions[0, 0]
        self.layers = list(map(_CacheLayer, step.cross_cache[::2], step.cross_cache[1::2]))

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def _make_cache_names(prefix: str, tensor_count: int) -> list[str]:
    return [f"{prefix}{KV_NAMES[index % 2]}_{index // 2}" for index in range(tensor_count)]
