"""The references of image and audio models."""

from pathlib import Path
from typing import Any

import numpy as np
import transformers

from exporters.models.model_wrapper import ModelWrapper
from exporters.parity.library_models import load_preprocessor, load_transformers_model
from exporters.parity.reference import Reference, convert_class_scores, pool_outputs
from exporters.parity.samples import write_audio, write_images
from exporters.pipeline.request import Request, Response
from exporters.pipeline.settings import PipelineOptions

WINDOW_FRAMES = 60
"""The window of a model that takes a waveform. The default of 30 s would take too long."""


class ImageReference(Reference):
    def __init__(self, wrapper: ModelWrapper, sample_directory: Path) -> None:
        self.model, self.model_class = load_transformers_model(wrapper), wrapper.spec.model_class
        self.processor = load_preprocessor(wrapper, transformers.AutoImageProcessor, backend="pil")
        self.sample_directory = sample_directory

    def make_requests(self) -> dict[str, Request]:
        return {f"an image in mode {path.stem}": Request((str(path),)) for path in write_images(self.sample_directory)}

    def compute_response(self, request: Request) -> Response:
        from transformers.image_utils import load_image

        image: Any = load_image(request.sources[0])
        if getattr(self.model.config, "num_channels", 3) == 1:  # The library converts every file to RGB.
            image = np.array(image.convert("L"))[:, :, None]
        if self.model_class == "AutoModelForImageClassification":
            classifier = transformers.pipeline(
                "image-classification", self.model, image_processor=self.processor, device="cpu"
            )
            return convert_class_scores(classifier(image, top_k=self.model.config.num_labels), self.model.config)
        outputs = self.model(**self.processor(image, return_tensors="pt"))
        return pool_outputs(outputs) if self.model_class == "AutoModel" else {}


class AudioReference(Reference):
    def __init__(self, wrapper: ModelWrapper, sample_directory: Path) -> None:
        self.model, self.model_class = load_transformers_model(wrapper), wrapper.spec.model_class
        self.extractor = load_preprocessor(wrapper, transformers.AutoFeatureExtractor)
        self.sample_directory = sample_directory
        if self.model.main_input_name == "input_values":
            self.options = PipelineOptions(max_tokens=WINDOW_FRAMES)
            self.window_samples = WINDOW_FRAMES * getattr(self.model.config, "inputs_to_logits_ratio", 1)
        else:
            self.window_samples = int(self.extractor.n_samples)

    def make_requests(self) -> dict[str, Request]:
        window_shares = {"a short clip": 0.43, "a clip": 0.71, "a long clip": 1.37}
        return {description: self.write_clip(share) for description, share in window_shares.items()}

    def write_clip(self, window_share: float) -> Request:
        sample_count = int(window_share * self.window_samples)
        path = self.sample_directory / f"{sample_count}.wav"
        write_audio(path, sample_count, self.extractor.sampling_rate)
        return Request((str(path),))

    def read_samples(self, request: Request) -> Any:
        """Read the file without the library, which needs ffmpeg for that."""
        import soundfile

        return soundfile.read(request.sources[0], dtype="float32")[0]

    def compute_response(self, request: Request) -> Response:
        all_samples = self.read_samples(request)
        samples, response = all_samples[: self.window_samples], {"truncated": len(all_samples) > self.window_samples}
        if self.model_class == "AutoModelForAudioClassification":
            classifier = transformers.pipeline(
                "audio-classification", self.model, feature_extractor=self.extractor, device="cpu"
            )
            config = self.model.config
            # The library's default for one label is a softmax, which is always 1.
            is_score = config.num_labels == 1 and config.problem_type != "regression"
            predictions = classifier(samples, top_k=None, function_to_apply="sigmoid" if is_score else None)
            return response | convert_class_scores(predictions, config)
        outputs = self.model(**self.extractor(samples, sampling_rate=self.extractor.sampling_rate, return_tensors="pt"))
        return response | (pool_outputs(outputs) if self.model_class == "AutoModel" else {})


class TranscriptionReference(AudioReference):
    def __init__(self, wrapper: ModelWrapper, sample_directory: Path) -> None:
        super().__init__(wrapper, sample_directory)
        self.recognizer = transformers.pipeline(
            "automatic-speech-recognition",
            self.model,
            tokenizer=load_preprocessor(wrapper, transformers.AutoTokenizer),
            feature_extractor=self.extractor,
            device="cpu",
        )

    def compute_response(self, request: Request, **options: Any) -> Response:
        window_seconds = self.window_samples / self.extractor.sampling_rate
        result = self.recognizer(
            self.read_samples(request), chunk_length_s=window_seconds, ignore_warning=True, **options
        )
        return {"text": result["text"], "truncated": False}
