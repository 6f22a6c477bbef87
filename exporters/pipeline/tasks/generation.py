"""Text generation from a prompt, a chat, an image or speech."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from ..batch_limits import BatchLimits, group_windows
from ..collation import collate_windows
from ..decoding import CachedDecoder, generate_tokens, get_cache_shape, get_unpadded_tokens
from ..encoders import create_encoder
from ..generation_settings import GenerationTaskSettings
from ..prompt_encoder import PromptEncoder
from ..prompt_lookup import PromptLookup
from ..request import Arrays, EncodedRequest, Request, Response, Window
from ..sampling import GREEDY, SamplingOptions, validate_token_count
from ..settings import PipelineOptions, PipelineSettings
from ..speculation import SpeculativeDecoder, StepCosts, VerifyingDecoder, get_step_widths, measure_step_costs
from ..text_encoder import TextEncoder
from ..token_selection import SelectionSettings, TokenRules, TokenSelector
from ..tokenizer import CLEAN_UP_PATTERNS, load_tokenizer
from .base import PipelineTask

REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"
"""A tokenizer decodes the bytes of an incomplete character to this."""
COST_MEASUREMENT_CAPACITY = 512


class GenerationTask(PipelineTask):
    """Gives the tokens of transformers' `generate` on each request alone, without beam search.

    A decoder serves one call at a time, so a caller with several threads must lock it.
    """

    def __init__(self, directory: Path, settings: PipelineSettings, options: PipelineOptions) -> None:
        super().__init__(directory, settings, options)
        self.task_settings: GenerationTaskSettings = settings["task_settings"]
        self.start_token, self.is_speech = self.task_settings["start_token"], settings["modality"] == "speech"
        encoder: Any = create_encoder(directory, settings, options)
        if isinstance(encoder, TextEncoder):
            self.tokenizer, encoder = encoder.tokenizer, PromptEncoder(encoder, self.task_settings)
        else:
            self.tokenizer = load_tokenizer(directory, self.task_settings)
        self.encoder = encoder
        self.step_costs: StepCosts = {}
        """If not empty, a batch of one row is decoded speculatively."""

    def enable_speculation(self, decoder: VerifyingDecoder, max_draft_length: int, example_inputs: Arrays) -> None:
        """Measure `step_costs` on `decoder`, which replaces its KV cache. An encoder runs on `example_inputs`."""
        capacity = min(COST_MEASUREMENT_CAPACITY, self.task_settings["max_positions"])
        decoder.allocate(1, capacity)
        if self.start_token is not None:
            decoder.encode({name: values[:1] for name, values in example_inputs.items()})
        self.step_costs = measure_step_costs(decoder, get_step_widths(max_draft_length), capacity)

    def preprocess(self, request: Request, max_new_tokens: int = 1) -> EncodedRequest:
        if isinstance(self.encoder, PromptEncoder):
            return self.encoder.encode(request, max_new_tokens)
        return self.encoder.encode(request)

    def postprocess(self, encoded: EncodedRequest, outputs: list[Arrays]) -> Response:
        """Each of `outputs` has one window's new token ids as "tokens"."""
        return {"text": self.decode_text([window_outputs["tokens"].tolist() for window_outputs in outputs])}

    def decode_text(self, window_tokens: Sequence[Sequence[int]]) -> str:
        """Return the text of one request, from the new tokens of each of its windows."""
        if not self.is_speech:
            [tokens] = window_tokens
            return self.tokenizer.decode(tokens, skip_special_tokens=True)
        from ..audio_encoder import merge_window_tokens

        special_tokens = set(self.task_settings["special_token_ids"])
        limit = self.task_settings["first_timestamp_token"] or np.inf
        text_tokens = [
            [token for token in tokens if token < limit and token not in special_tokens] for tokens in window_tokens
        ]
        return self.tokenizer.decode(merge_window_tokens(text_tokens), skip_special_tokens=True).strip()

    def stream(
        self, decoder: CachedDecoder, request: Request, max_new_tokens: int, sampling: SamplingOptions = GREEDY
    ) -> Iterator[str]:
        """Yield the text of the response in pieces of whole characters.

        A recording of several windows is one piece, because each window can change the end of the text before it.
        """
        validate_token_count(max_new_tokens)
        encoded = self.preprocess(request, max_new_tokens)
        if len(encoded.windows) > 1:
            [outputs] = self.generate_token_ids(decoder, [encoded], max_new_tokens, sampling=sampling)
            yield self.postprocess(encoded, outputs)["text"]
            return
        # The clean-up of spaces can rewrite the end of the text when the next token arrives.
        unstable_count = max(map(len, CLEAN_UP_PATTERNS)) if self.task_settings["clean_up_spaces"] else 0
        text, sent_count = "", 0
        inputs, token_count = self._allocate_batch(decoder, encoded.windows, max_new_tokens)
        for window_tokens in self.decode_batch(decoder, inputs, token_count, sampling):
            text = self.decode_text(window_tokens)
            stable_count = len(text.rstrip(REPLACEMENT_CHARACTER)) - unstable_count
            if stable_count > sent_count:
                yield text[sent_count:stable_count]
                sent_count = stable_count
        if text[sent_count:]:
            yield text[sent_count:]

    def generate_token_ids(
        self,
        decoder: CachedDecoder,
        encoded_requests: Sequence[EncodedRequest],
        max_new_tokens: int,
        batch_size: int = 1,
        sampling: SamplingOptions = GREEDY,
    ) -> list[list[Arrays]]:
        """Return each request's `outputs` for `postprocess`. A window's tokens include its end token."""
        windows = [window for encoded in encoded_requests for window in encoded.windows]
        outputs: dict[int, Arrays] = {}
        for group in group_windows(self.settings, self.options, windows, BatchLimits(batch_size)):
            # A prompt near the model's limit gets fewer tokens, which must not shorten the other rows of its batch.
            token_counts = {index: self.clamp_token_count(windows[index].length, max_new_tokens) for index in group}
            for _, subgroup in itertools.groupby(group, token_counts.get):
                indices = list(subgroup)
                inputs, token_count = self._allocate_batch(decoder, [windows[i] for i in indices], max_new_tokens)
                *_, rows = self.decode_batch(decoder, inputs, token_count, sampling)
                outputs |= {index: {"tokens": np.array(tokens, np.int64)} for index, tokens in zip(indices, rows)}
        ordered_outputs = (outputs[index] for index in range(len(windows)))
        return [list(itertools.islice(ordered_outputs, len(encoded.windows))) for encoded in encoded_requests]

    def clamp_token_count(self, window_length: int, max_new_tokens: int) -> int:
        """Return the number of new tokens that fit in the model's positions after a window of `window_length`."""
        prompt_length = window_length if self.start_token is None else 1 + len(self.task_settings["prefix_tokens"])
        return min(max_new_tokens, self.task_settings["max_positions"] - prompt_length)

    def decode_batch(
        self, decoder: CachedDecoder, inputs: Arrays, max_new_tokens: int, sampling: SamplingOptions = GREEDY
    ) -> Iterator[list[list[int]]]:
        """Yield every row's new tokens after each step, until all rows have stopped. The lists grow in place.

        The KV cache must be allocated for the prompt, the prefix and `max_new_tokens`.
        """
        settings = self.task_settings
        selection = SelectionSettings(
            TokenRules(**settings["rules"]),
            settings["end_tokens"],
            settings["prefix_tokens"],
            settings["language_tokens"],
            max_new_tokens,
            sampling,
        )
        step_count, prompts = len(selection.prefix_tokens) + max_new_tokens, get_unpadded_tokens(inputs)
        if self.step_costs and len(prompts) == 1:
            drafter = PromptLookup(prompts[0], self.step_costs, settings["end_tokens"])
            decoder = SpeculativeDecoder(cast(VerifyingDecoder, decoder), drafter, step_count)
        selectors = {
            row: TokenSelector(selection, tokens if self.start_token is None else [self.start_token], tokens)
            for row, tokens in enumerate(prompts)
        }
        rows: list[list[int]] = [[] for _ in selectors]
        fetch_logits = functools.cache(decoder.logits)

        def get_row_logits(row: int) -> Any:
            return fetch_logits()[row]

        def select_tokens(predicted_tokens: Any) -> Any:
            fetch_logits.cache_clear()
            next_tokens = np.array(predicted_tokens)
            for row, selector in list(selectors.items()):
                next_tokens[row] = selector.select_token(int(next_tokens[row]), functools.partial(get_row_logits, row))
                if selector.new_token_count > 0:
                    rows[row].append(selector.tokens[-1])
                    if self._should_stop(selector.tokens):
                        del selectors[row]
            return next_tokens

        rescale_length = settings["rescale_length"]
        for _ in generate_tokens(decoder, inputs, self.start_token, step_count, (), select_tokens, rescale_length):
            yield rows
            if not selectors:
                return

    def _allocate_batch(
        self, decoder: CachedDecoder, windows: Sequence[Window], max_new_tokens: int
    ) -> tuple[Arrays, int]:
        """Allocate the KV cache for `windows`, and return their inputs and the number of new tokens that fit."""
        inputs = collate_windows(self.settings, windows, 0, 0)
        token_count = self.clamp_token_count(max(window.length for window in windows), max_new_tokens)
        step_count = len(self.task_settings["prefix_tokens"]) + token_count
        decoder.allocate(*get_cache_shape(inputs, self.start_token, step_count))
        return inputs, token_count

    def _should_stop(self, tokens: list[int]) -> bool:
        """Return whether the last of `tokens` is an end token, or completes a stop string."""
        if tokens[-1] in self.task_settings["end_tokens"]:
            return True
        for stop_string in self.task_settings["stop_strings"]:
            # A token has at least one byte. One more token keeps a leading space, which decoding would drop.
            tail = tokens[-len(stop_string.encode()) - 1 :]
            text = self.tokenizer.decode(tail)
            previous_length = len(self.tokenizer.decode(tail[:-1]).rstrip(REPLACEMENT_CHARACTER))
            if stop_string in text[max(0, previous_length - len(stop_string) + 1) :]:
                return True
        return False
