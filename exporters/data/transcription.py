"""Transcription of a generation reference's batches, by the task code that a bundle runs."""

from collections import defaultdict
from pathlib import Path
from typing import cast

from exporters.data import predictions
from exporters.data.examples import StoredExamples
from exporters.pipeline.decoding import CachedDecoder
from exporters.pipeline.tasks.generation import GenerationTask


def transcribe_examples(reference_directory: Path, decoder: CachedDecoder, max_new_tokens: int) -> list[str]:
    """Return each dataset item's transcript. `decoder` must have a KV cache of the reference's capacity.

    An example's annotation "item" has the item index of each window. An item's windows are stored in order.
    """
    task = cast(GenerationTask, predictions.open_pipeline(reference_directory).task)
    token_count = task.clamp_token_count(1, max_new_tokens)
    window_tokens: dict[int, list[list[int]]] = defaultdict(list)
    for example in StoredExamples(reference_directory):
        *_, rows = task.decode_batch(decoder, example.inputs, token_count)
        for item_index, tokens in zip(example.annotations["item"].tolist(), rows):
            window_tokens[item_index].append(tokens)
    return [task.decode_text(window_tokens[item_index]) for item_index in sorted(window_tokens)]
