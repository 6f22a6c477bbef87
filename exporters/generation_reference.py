"""Build the reference for generation: prompts, transformers' greedy tokens, and its logits under teacher forcing."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin

from exporters.cache.metadata import DatasetGenerationReferenceMetadata, GenerationReferenceMetadata
from exporters.cache.store import Artifact
from exporters.data import examples, ground_truth, labels, predictions
from exporters.data.base import BatchGenerator
from exporters.data.batching import MIN_CALLS, BatchingConfig, plan_batches, save_sizes, select_batch_ranks
from exporters.data.dataset import SPEECH, Dataset
from exporters.data.dataset_requests import preprocess_item, require_modality
from exporters.data.examples import Example
from exporters.data.object_store import ObjectStore
from exporters.data.predictions import ReferenceRow
from exporters.data.transcription import transcribe_examples
from exporters.generation.longrope import get_rescale_length
from exporters.models import generation_settings
from exporters.models.eager_decoder import EagerDecoder
from exporters.models.loading import load_model, load_shared_model
from exporters.models.model_wrapper import ModelWrapper
from exporters.pipeline.decoding import NOT_FORCED, move_padding
from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.request import Window
from exporters.spec import DECODE, Arrays, ModelSpec, Shape, Unsupported

MIN_CHECKED_POSITIONS = 256
"""The accuracy check compares the logits of at least this many token positions."""
MIN_CHECKED_STEPS = 32
"""The check decodes this many steps even for a shorter request, so that it needs few prompts."""
TIMED_PROMPTS = 16
"""Of a dataset. Each needs the length of its fp32 reply, which is too slow to generate for every row."""


def build_from_synthetic_data(
    output_directory: Path, spec: ModelSpec, data: BatchGenerator, shape: Shape, new_token_count: int
) -> GenerationReferenceMetadata:
    """Save examples with synthetic prompts. The first is unpadded and is timed; every second one is left-padded."""
    wrapper = load_shared_model(spec)
    metadata = _get_metadata(wrapper, shape.sequence_length, new_token_count)
    step_count, checked_rows = metadata["steps"], _select_checked_rows(shape.batch_size, metadata["steps"])

    def iter_examples() -> Iterator[Example]:
        for variant in range(_count_checked_batches(shape.batch_size, step_count)):
            prompt, forced_tokens = _make_synthetic_prompt(wrapper, data, shape, step_count, variant)
            annotations = _compute_forced_logits(wrapper, prompt, forced_tokens, checked_rows)
            annotations |= _generate_greedy(wrapper, prompt, new_token_count) if variant == 0 else {}
            yield Example(prompt, annotations=annotations)

    examples.save_examples(output_directory, iter_examples())
    return metadata


def build_from_dataset(
    output_directory: Path,
    pipeline_artifact: Artifact,
    spec: ModelSpec,
    dataset: Dataset,
    batching: BatchingConfig,
    new_token_count: int,
) -> DatasetGenerationReferenceMetadata:
    """Save one example per batch of the windows that the pipeline makes of `dataset`.

    A sample of batches, from short to long, is teacher-forced with the fp32 model's greedy tokens. Another is
    timed, and has the fp32 model's reply up to its end token. For speech, every row is also transcribed.
    """
    wrapper, is_speech = load_shared_model(spec), dataset.modality == SPEECH
    if dataset.has_pairs:
        raise Unsupported("a prompt must be a single text, not a pair: name one --text_column")
    if not batching.max_tokens and not wrapper.config.is_encoder_decoder:
        batching = batching._replace(max_tokens=generation_settings.get_max_positions(wrapper) - new_token_count)
    predictions.save_pipeline(output_directory, pipeline_artifact.directory, batching.to_pipeline_options())
    pipeline = predictions.open_pipeline(output_directory)
    require_modality(dataset, pipeline.settings)
    label_note = "" if is_speech else ground_truth.drop_unscored_labels(dataset, pipeline.settings["task"])[1]

    windows: ObjectStore[Window] = ObjectStore.create_temporary_file(output_directory)
    item_indices, lengths, truncated_count = _preprocess_items(pipeline, dataset, windows)
    # All batches get the same row count, because the KV cache is allocated once.
    batch_plan = [batch._replace(row_count=batching.size) for batch in plan_batches(lengths, batching, max(lengths))]
    metadata = _get_metadata(wrapper, max(batch.length for batch in batch_plan), new_token_count)
    indices_by_length = sorted(range(len(batch_plan)), key=lambda index: batch_plan[index].length)
    checked_ranks = select_batch_ranks(range(_count_checked_batches(batching.size, metadata["steps"])), len(batch_plan))
    checked_indices = {indices_by_length[rank] for rank in checked_ranks}
    checked_items: set[int] = set()
    timed_ranks = select_batch_ranks(range(max(MIN_CALLS, TIMED_PROMPTS // batching.size)), len(batch_plan))
    timed_batches = {
        index: [windows[window] for window in batch_plan[index].item_indices]
        for index in (indices_by_length[rank] for rank in timed_ranks)
    }
    replies = dict(zip(timed_batches, _generate_replies(wrapper, pipeline, timed_batches.values(), new_token_count)))

    def iter_examples() -> Iterator[Example]:
        for index, batch in enumerate(batch_plan):
            prompt = pipeline.collate([windows[window] for window in batch.item_indices], batch.row_count, batch.length)
            annotations: Arrays = {"item": np.array([item_indices[window] for window in batch.item_indices])}
            annotations |= replies.get(index, {})
            if index in checked_indices:
                checked_rows = _select_checked_rows(len(batch.item_indices), metadata["steps"])
                annotations |= _generate_greedy(wrapper, prompt, metadata["steps"])
                annotations |= _compute_forced_logits(wrapper, prompt, annotations["greedy"], checked_rows)
                checked_items.update(annotations["item"][checked_rows].tolist())
            yield Example(prompt, annotations=annotations)

    with windows:
        examples.save_examples(output_directory, iter_examples())
    save_sizes(output_directory, batch_plan, lengths)
    if is_speech:
        # A transcript has `new_token_count` tokens after the prefix, whereas a timed request counts the prefix.
        transcript_capacity = min(1 + len(metadata["first_tokens"]) + new_token_count, metadata["most_positions"])
        metadata["capacity"] = max(metadata["capacity"], transcript_capacity)
        decoder = EagerDecoder(load_model(replace(spec, stage=DECODE)))
        decoder.allocate(batching.size, metadata["capacity"])
        _save_transcripts(output_directory, decoder, dataset, new_token_count)
    return {
        **metadata,
        "task": pipeline.settings["task"],
        "rows": len(dataset.items if is_speech else checked_items),
        "requests": len(dataset.items),
        "cut": truncated_count,
        "label_note": label_note,
        "calls": MIN_CALLS,
        "timed_batches": [(index, len(reply["greedy"])) for index, reply in replies.items()],
    }


def _preprocess_items(
    pipeline: Pipeline, dataset: Dataset, windows: ObjectStore[Window]
) -> tuple[list[int], list[int], int]:
    """Append every window to `windows`. Return each one's item index and length, and the truncated item count."""
    item_indices, lengths, truncated_count = [], [], 0
    for item_index, item in enumerate(dataset.items):
        encoded = preprocess_item(pipeline, dataset, item)
        truncated_count += encoded.truncated
        for window in encoded.windows:
            windows.append(window)
            item_indices.append(item_index)
            lengths.append(window.length)
    return item_indices, lengths, truncated_count


def _generate_replies(
    wrapper: ModelWrapper, pipeline: Pipeline, batches: Collection[list[Window]], max_new_tokens: int
) -> Iterator[Arrays]:
    """Yield the result of `_generate_greedy` for each batch, up to the end token of its longest reply."""
    end_tokens = generation_settings.get_end_tokens(wrapper)
    batch_iterator, group_size = iter(batches), max(1, TIMED_PROMPTS // max(map(len, batches)))
    while group := list(itertools.islice(batch_iterator, group_size)):  # Small batches are generated together.
        prompt = pipeline.collate(list(itertools.chain(*group)))
        tokens, leads = _generate_greedy(wrapper, prompt, max_new_tokens, end_tokens or None).values()
        is_end = np.isin(tokens, end_tokens)
        is_reply = is_end.cumsum(0) - is_end == 0
        for start, end in itertools.pairwise(np.cumsum([0, *map(len, group)])):
            reply = np.s_[: is_reply[:, start:end].any(1).sum(), start:end]
            yield {"greedy": tokens[reply], "leads": np.where(is_reply, leads, 0)[reply]}


def _save_transcripts(output_directory: Path, decoder: EagerDecoder, dataset: Dataset, max_new_tokens: int) -> None:
    transcripts = labels.get_text_labels(dataset) if dataset.has_labels else [None] * len(dataset.items)
    texts = transcribe_examples(output_directory, decoder, max_new_tokens)
    rows_path = output_directory / predictions.REFERENCE_ROWS_FILENAME
    with ObjectStore[ReferenceRow].create_file(rows_path) as reference_rows:
        for item, text, label in zip(dataset.items, texts, transcripts, strict=True):
            reference_rows.append(ReferenceRow(item.row, text, label, None))


def _get_metadata(wrapper: ModelWrapper, prompt_length: int, new_token_count: int) -> GenerationReferenceMetadata:
    settings = generation_settings.get_generation_settings(wrapper)
    prefill_length = prompt_length if settings["start_token"] is None else 1
    step_count = max(new_token_count, min(MIN_CHECKED_STEPS, settings["most_positions"] - prefill_length))
    return {**settings, "outputs": ["logits"], "steps": step_count, "capacity": prefill_length + step_count}


def _count_checked_batches(row_count: int, step_count: int) -> int:
    """Return the number of batches, at least 2, that together have `MIN_CHECKED_POSITIONS` checked positions."""
    positions_per_batch = len(_select_checked_rows(row_count, step_count)) * min(step_count, MIN_CHECKED_POSITIONS)
    return max(2, math.ceil(MIN_CHECKED_POSITIONS / positions_per_batch))


def _select_checked_rows(row_count: int, step_count: int) -> list[int]:
    """Return evenly spaced row indices of a batch, including the first and the last."""
    checked_count = min(row_count, max(2, math.ceil(MIN_CHECKED_POSITIONS / 2 / step_count)))
    return np.linspace(0, row_count - 1, checked_count).round().astype(int).tolist()


def _make_synthetic_prompt(
    wrapper: ModelWrapper, data: BatchGenerator, shape: Shape, step_count: int, variant: int
) -> tuple[Arrays, Any]:
    """Return a prompt, and the tokens to force after it with shape [steps, rows]."""
    row_count, width = shape
    if wrapper.config.is_encoder_decoder:
        encoder_names = tuple(name for name in wrapper.input_names if name != "decoder_input_ids")
        prompt = data.make_batch(replace(wrapper.signature, names=encoder_names), shape, variant, variant % 2 == 1)
        decoder_inputs = data.make_batch(
            replace(wrapper.signature, names=("decoder_input_ids",)),
            Shape(row_count, step_count + 1),
            variant + MIN_CHECKED_POSITIONS,
        )
        forced_tokens = decoder_inputs["decoder_input_ids"][:, 1:]
    else:
        sequences = data.make_batch(wrapper.signature, Shape(row_count, width + step_count), variant)["input_ids"]
        lengths = np.random.default_rng(variant).integers(max(1, width // 3), max(2, width * 3 // 4 + 1), row_count)
        lengths = lengths if variant % 2 else np.full(row_count, width)
        mask = (np.arange(width) < lengths[:, None]).astype(np.int64)
        prompt = {
            "input_ids": np.where(mask, sequences[:, :width], wrapper.signature.pad_token),
            "attention_mask": mask,
        }
        forced_tokens = np.stack([row[length : length + step_count] for row, length in zip(sequences, lengths)])
    return dict(move_padding(prompt, to_left=True)), forced_tokens.T


def _compute_forced_logits(wrapper: ModelWrapper, prompt: Arrays, forced_tokens: Any, rows: Sequence[int]) -> Arrays:
    """Compute the teacher-forced logits of `rows`, in one forward pass per row with no padding and no KV cache."""
    step_indices = np.unique(np.linspace(0, len(forced_tokens) - 1, MIN_CHECKED_POSITIONS).round().astype(int))
    logits = []
    for row in rows:
        row_inputs = {name: values[row : row + 1] for name, values in prompt.items()}
        if "attention_mask" in row_inputs:
            row_inputs = {name: values[:, row_inputs["attention_mask"][0] > 0] for name, values in row_inputs.items()}
        if wrapper.config.is_encoder_decoder:
            start_token = generation_settings.get_decoder_start_token(wrapper)
            row_inputs["decoder_input_ids"] = np.array([[start_token, *forced_tokens[:-1, row]]])
        else:
            input_ids = np.concatenate([row_inputs["input_ids"], forced_tokens[None, :-1, row]], 1)
            row_inputs = {"input_ids": input_ids, "attention_mask": np.ones_like(input_ids)}
        row_logits = wrapper.compute_outputs(row_inputs)["logits"][0]
        if 0 < (rescale_length := get_rescale_length(wrapper.config)) < len(row_logits):
            # The steps up to that length ran before the rotary frequencies changed.
            short_inputs = {name: values[:, :rescale_length] for name, values in row_inputs.items()}
            row_logits[:rescale_length] = wrapper.compute_outputs(short_inputs)["logits"][0]
        logits.append(row_logits[-len(forced_tokens) :][step_indices])
    return {
        "forced": forced_tokens,
        "checked_rows": np.array(rows),
        "steps": step_indices,
        "logits": np.stack(logits, 1),
    }


def _generate_greedy(
    wrapper: ModelWrapper, prompt: Arrays, max_new_tokens: int, end_tokens: list[int] | None = None
) -> Arrays:
    """Run transformers' `generate` without the checkpoint's penalties, until every row has one of `end_tokens`.

    Return the tokens as "greedy", and as "leads" each token's margin over the second-best logit, in standard
    deviations of the logits.
    """
    if get_rescale_length(wrapper.config) and not (masks := prompt["attention_mask"] > 0).all():
        # In a batch, transformers would change every row's rotary frequencies with those of the longest.
        rows = ({name: values[row, mask][None] for name, values in prompt.items()} for row, mask in enumerate(masks))
        results = [_generate_greedy(wrapper, row_inputs, max_new_tokens) for row_inputs in rows]
        return {name: np.hstack([result[name] for result in results]) for name in results[0]}
    model, forced_prefix = wrapper.model, generation_settings.get_forced_prefix(wrapper)
    margins: list[Any] = []

    def process_logits(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if len(margins) < len(forced_prefix) and forced_prefix[len(margins)] != NOT_FORCED:
            forced_ids = torch.tensor([forced_prefix[len(margins)]] * len(scores))
            scores = torch.nn.functional.one_hot(forced_ids, scores.shape[1]).float()
        top_two = scores.topk(2).values
        margins.append(((top_two[:, 0] - top_two[:, 1]) / scores.std(-1)).numpy())
        return scores

    prompt = dict(move_padding(prompt, to_left=not model.config.is_encoder_decoder))
    greedy_config = GenerationConfig(
        max_new_tokens=max_new_tokens,
        use_cache=True,
        eos_token_id=end_tokens,
        decoder_start_token_id=generation_settings.get_decoder_start_token(wrapper),
        pad_token_id=wrapper.signature.pad_token,
    )
    original_config, model.generation_config = model.generation_config, greedy_config
    try:
        tensors = {name: torch.from_numpy(np.array(values)) for name, values in prompt.items()}
        sequences = GenerationMixin.generate(model, **tensors, logits_processor=[process_logits])
    finally:
        model.generation_config = original_config
    return {"greedy": sequences[:, -len(margins) :].numpy().T, "leads": np.stack(margins)}
