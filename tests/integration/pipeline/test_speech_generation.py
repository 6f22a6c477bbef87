"""Whisper through the generation task, against transformers' speech recognition pipeline."""

import numpy as np
import pytest
import soundfile

from exporters.cache.store import Artifact
from exporters.data.batching import BatchingConfig
from exporters.data.dataset import SPEECH, Dataset, DatasetItem
from exporters.data.predictions import open_reference_rows
from exporters.pipeline.decoding import NOT_FORCED
from exporters.pipeline.request import Request
from exporters.spec import ModelSpec
from tests.support.batching import generate_responses
from tests.support.generative_models import open_generation_pipeline
from tests.support.speech_models import (
    GERMAN,
    NO_TIMESTAMPS,
    SAMPLING_RATE,
    TRANSCRIBE,
    TRANSLATE,
    save_whisper,
)


def write_clips(directory):
    """Return the samples and the requests of a pure tone, and of two clips that are longer than a window."""
    rng = np.random.default_rng(0)
    clips = [np.sin(np.arange(8000) / 5), rng.normal(0, 0.1, 24_000), rng.normal(0, 0.01, 40_000)]
    requests = [Request((str(directory / f"{index}.wav"),)) for index in range(len(clips))]
    for request, samples in zip(requests, clips):
        soundfile.write(request.sources[0], samples, SAMPLING_RATE, "FLOAT")
    return clips, requests


@pytest.mark.parametrize(
    ("generation_config", "expected_prefix"),
    [
        ({}, [NOT_FORCED, TRANSCRIBE, NO_TIMESTAMPS]),
        ({"language": "german", "task": "translate"}, [GERMAN, TRANSLATE, NO_TIMESTAMPS]),
    ],
)
def test_short_and_long_recordings_equal_chunked_pipeline(tmp_path, generation_config, expected_prefix):
    import transformers

    directory = save_whisper(tmp_path / "whisper", **generation_config)
    task, decoder = open_generation_pipeline(directory, "whisper")
    assert task.task_settings["prefix_tokens"] == expected_prefix

    clips, requests = write_clips(tmp_path)
    library = transformers.pipeline("automatic-speech-recognition", str(directory), device="cpu")
    options = {"chunk_length_s": 1, "generate_kwargs": {"max_new_tokens": 8, "num_beams": 1}}
    expected = [library(samples.astype(np.float32), **options)["text"].strip() for samples in clips]
    assert generate_responses(task, decoder, requests, 8, batch_size=3) == [{"text": text} for text in expected]
    assert ["".join(task.stream(decoder, request, 8)) for request in requests] == expected


def test_dataset_reference_transcribes_every_window_as_a_bundle_does(tmp_path):
    from exporters.generation_reference import build_from_dataset

    directory = save_whisper(tmp_path / "whisper")
    task, decoder = open_generation_pipeline(directory, "whisper")
    _, requests = write_clips(tmp_path)
    items = tuple(DatasetItem(row, request.sources, "label") for row, request in enumerate(requests, 1))
    spec = ModelSpec("tiny", str(directory), "identity", "AutoModelForSpeechSeq2Seq")
    dataset = Dataset("clips", "", SPEECH, items)
    metadata = build_from_dataset(tmp_path, Artifact(task.directory, {}), spec, dataset, BatchingConfig(4), 40)
    assert metadata["cut"] == 0
    with open_reference_rows(tmp_path) as reference_rows:
        assert [{"text": row.prediction} for row in reference_rows] == generate_responses(task, decoder, requests, 40)
