"""Image and audio pipelines against the pipelines of transformers."""

import json
import string

import numpy as np
import pytest
import soundfile

from exporters.pipeline.audio_encoder import merge_window_tokens
from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.request import Request, RequestError
from exporters.pipeline.settings import PipelineOptions
from exporters.spec import ModelSpec, Unsupported
from tests.support.datasets import write_images
from tests.support.tiny_models import save_model

SAMPLING_RATE = 100
"""A window of 30 s is then 300 frames of the tiny model."""
CTC_TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase[:5]]


def export_pipeline(directory, model_class):
    """Write the pipeline of the checkpoint in `directory` to its subdirectory `pipeline`, and return a session."""
    from exporters.models.loading import load_model
    from exporters.models.pipeline_export import write_pipeline

    wrapper = load_model(ModelSpec("tiny", str(directory), "identity", model_class))
    (directory / "pipeline").mkdir()
    write_pipeline(directory / "pipeline", wrapper, False)
    return wrapper.compute_outputs


def write_clips(directory, sample_counts):
    """Return the clips' samples and requests."""
    rng = np.random.default_rng(0)
    clips = [rng.normal(0, 0.1, sample_count).astype(np.float32) for sample_count in sample_counts]
    for index, samples in enumerate(clips):
        soundfile.write(directory / f"{index}.wav", samples, SAMPLING_RATE, "FLOAT")
    return clips, [Request((str(directory / f"{index}.wav"),)) for index in range(len(clips))]


def save_audio_model(directory, model_class):
    import transformers

    save_model("wav2vec2", directory, model_class, vocab_size=len(CTC_TOKENS), initializer_range=0.2)
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=SAMPLING_RATE).save_pretrained(directory)


@pytest.fixture(scope="module")
def ctc_model(tmp_path_factory):
    import transformers

    directory = tmp_path_factory.mktemp("ctc")
    save_audio_model(directory, "AutoModelForCTC")
    (directory / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(CTC_TOKENS)}))
    transformers.Wav2Vec2CTCTokenizer(str(directory / "vocab.json")).save_pretrained(directory)
    return directory, export_pipeline(directory, "AutoModelForCTC")


@pytest.mark.parametrize(("max_tokens", "chunk_seconds"), [(0, 30), (47, 4.7)])
def test_ctc_in_batch_of_unequal_clips_equals_chunked_pipeline_on_each(ctc_model, tmp_path, max_tokens, chunk_seconds):
    import transformers

    directory, session = ctc_model
    window = round(chunk_seconds * SAMPLING_RATE)
    clips, requests = write_clips(tmp_path, [20, 333, 333, window, window + 1, 2 * window + 345])
    library = transformers.pipeline("automatic-speech-recognition", str(directory), device="cpu")
    expected = [library(samples, chunk_length_s=chunk_seconds) for samples in clips]
    assert Pipeline(directory / "pipeline", PipelineOptions(max_tokens)).run(session, requests, 4) == expected


@pytest.mark.parametrize("sample_count", [0, 19])
def test_ctc_rejects_clip_shorter_than_one_frame_and_names_row(ctc_model, tmp_path, sample_count):
    _, requests = write_clips(tmp_path, [100, sample_count])
    with pytest.raises(RequestError, match=rf"rows\[1\] has {sample_count} audio samples.* at least 20"):
        Pipeline(ctc_model[0] / "pipeline").preprocess(requests)


def test_audio_classifier_equals_pipeline_on_first_window_and_reports_truncation(tmp_path):
    import transformers

    save_audio_model(tmp_path, "AutoModelForAudioClassification")
    session = export_pipeline(tmp_path, "AutoModelForAudioClassification")
    clips, requests = write_clips(tmp_path, [500, 3000, 3001])
    library = transformers.pipeline("audio-classification", str(tmp_path), device="cpu")
    responses = Pipeline(tmp_path / "pipeline").run(session, requests, 4)
    expected_scores = [library(samples[:3000])[0]["score"] for samples in clips]
    assert [response["probability"] for response in responses] == pytest.approx(expected_scores, abs=1e-5)
    assert ["truncated" in response for response in responses] == [False, False, True]


def test_image_classifier_equals_pipeline(tmp_path):
    import transformers

    save_model("vit", tmp_path, "AutoModelForImageClassification", initializer_range=0.2)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    session = export_pipeline(tmp_path, "AutoModelForImageClassification")
    paths = list(map(str, write_images(tmp_path / "images", "abc")))
    expected = [top[0] for top in transformers.pipeline("image-classification", str(tmp_path), device="cpu")(paths)]
    responses = Pipeline(tmp_path / "pipeline").run(session, [Request((path,)) for path in paths], 2)
    assert responses == [
        {"label": top["label"], "probability": pytest.approx(top["score"], abs=1e-5)} for top in expected
    ]


def test_write_pipeline_rejects_processor_that_keeps_aspect_ratio(tmp_path):
    import transformers

    save_model("vit", tmp_path, "AutoModelForImageClassification")
    transformers.BitImageProcessorPil(size={"shortest_edge": 32}, do_center_crop=False).save_pretrained(tmp_path)
    with pytest.raises(Unsupported, match="varying size"):
        export_pipeline(tmp_path, "AutoModelForImageClassification")


def test_merge_window_tokens_equals_whisper_merge_on_noisy_overlaps():
    from transformers.models.whisper.tokenization_whisper import _find_longest_common_sequence

    rng = np.random.default_rng(0)
    for _ in range(100):
        transcript = rng.integers(0, 12, 60)
        windows = [transcript[start : start + rng.integers(0, 30)] for start in (0, 15, 30)]
        windows = [np.where(rng.random(len(tokens)) < 0.2, 12, tokens).tolist() for tokens in windows]
        assert merge_window_tokens(windows) == _find_longest_common_sequence(list(filter(None, windows)) or [[]])
