"""Convert an audio file to model inputs with transformers' feature extractor."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from .media import get_media_path, load_audio, load_processor
from .request import EncodedRequest, Request, RequestError, Window
from .settings import PipelineOptions, PipelineSettings

WAVEFORM_INPUT = "input_values"
TRANSCRIPTION_TASKS = ("ctc", "generation")
MARGINS_PER_WINDOW = 6
"""A margin is a sixth of a window, the default `stride_length_s` of transformers' speech recognition pipeline."""
MIN_OVERLAP_MATCHES = 2
OVERLAP_LENGTH_BONUS = 1e-4


class AudioSettings(TypedDict):
    window_samples: int
    min_samples: int
    """The length of the shortest clip from which the model computes a frame."""
    samples_per_frame: int
    """Window boundaries are multiples of this."""
    trust_remote_code: bool


class AudioSpan(NamedTuple):
    """The samples of one window. A margin is context for the model, and is transcribed by the adjacent window."""

    start: int
    length: int
    left_margin: int
    right_margin: int


class AudioEncoder:
    """Splits a long clip into overlapping windows for transcription, and truncates it to one window for other tasks.

    For a model that takes a waveform, `options.max_tokens` is the length of a window in frames.
    """

    def __init__(self, directory: Path, settings: PipelineSettings, options: PipelineOptions) -> None:
        audio_settings: AudioSettings = settings["encoder"]
        self.directory, self.trust_remote_code = directory, audio_settings["trust_remote_code"]
        self.input_name = settings["input_names"][0]
        self.is_transcription = settings["task"] in TRANSCRIPTION_TASKS
        self.min_samples, self.samples_per_frame = audio_settings["min_samples"], audio_settings["samples_per_frame"]
        self.window_samples = audio_settings["window_samples"]
        if self.input_name == WAVEFORM_INPUT:
            if options.fixed_length:
                raise ValueError("this graph takes audio of one length only, and padding changes the model's result")
            self.window_samples = options.max_tokens * self.samples_per_frame or self.window_samples
        self.margin = round(self.window_samples / MARGINS_PER_WINDOW / self.samples_per_frame) * self.samples_per_frame
        if 2 * self.margin < self.min_samples:
            raise ValueError(f"a window of {options.max_tokens} audio frames is too short for this model: raise -s")

    @cached_property
    def extractor(self) -> Any:
        """Loaded on first use, so that a process that only postprocesses does not import transformers."""
        return load_processor("AutoFeatureExtractor", self.directory, self.trust_remote_code)

    def encode(self, request: Request) -> EncodedRequest:
        """The result's `context` has one `AudioSpan` per window."""
        max_samples = None if self.is_transcription else self.window_samples + 1
        samples = load_audio(get_media_path(request), self.extractor.sampling_rate, max_samples)
        if len(samples) < self.min_samples:
            raise RequestError(f"has {len(samples)} audio samples, and the model requires at least {self.min_samples}")
        truncated = len(samples) == max_samples
        spans = self._plan_spans(len(samples) - truncated)
        windows = [self._extract_features(samples[span.start : span.start + span.length]) for span in spans]
        return EncodedRequest(windows, truncated, spans)

    def _plan_spans(self, sample_count: int) -> list[AudioSpan]:
        spans, start = [], 0
        while start + self.window_samples < sample_count:
            spans.append(AudioSpan(start, self.window_samples, self.margin if start else 0, self.margin))
            start += self.window_samples - 2 * self.margin
        return [*spans, AudioSpan(start, sample_count - start, self.margin if start else 0, 0)]

    def _extract_features(self, samples: Any) -> Window:
        features = self.extractor(samples, sampling_rate=self.extractor.sampling_rate, return_tensors="np")
        values = features[self.input_name][0].astype(np.float32)
        return Window({self.input_name: values}, len(values) if self.input_name == WAVEFORM_INPUT else 1)


def merge_window_tokens(window_tokens: Sequence[Sequence[int]]) -> list[int]:
    """Join the transcripts of overlapping windows, as transformers' chunked pipeline does for Whisper.

    Each element has one window's text tokens, without special tokens. Adjacent transcripts are aligned at the shift
    with the highest share of equal tokens, and joined at the middle of that overlap.
    """
    merged: list[int] = []
    previous: list[int] = []
    for tokens in filter(len, window_tokens):
        is_equal = np.equal.outer(previous, tokens)
        best_score, previous_end, start = 0.0, len(previous), 0
        for shift in range(1, len(previous) + len(tokens)):
            offset = shift - len(previous)
            overlap = is_equal.diagonal(offset)
            match_count = int(overlap.sum())
            score = match_count / shift + shift * OVERLAP_LENGTH_BONUS
            if match_count >= MIN_OVERLAP_MATCHES and score > best_score:
                best_score = score
                previous_end, start = max(0, -offset) + len(overlap) // 2, max(0, offset) + len(overlap) // 2
        merged += previous[:previous_end]
        previous = list(tokens[start:])
    return merged + previous
