"""Speech recognition with a CTC head."""

from functools import cached_property
from pathlib import Path
from typing import Any

from ..audio_encoder import AudioEncoder
from ..media import load_processor
from ..request import Arrays, EncodedRequest, Request, Response
from ..settings import PipelineOptions, PipelineSettings
from .base import PipelineTask


class CtcTask(PipelineTask):
    """Concatenates the windows' frames without their margins, as transformers' pipeline does with `chunk_length_s`."""

    def __init__(self, directory: Path, settings: PipelineSettings, options: PipelineOptions) -> None:
        super().__init__(directory, settings, options)
        self.encoder = AudioEncoder(directory, settings, options)

    @cached_property
    def tokenizer(self) -> Any:
        return load_processor("AutoTokenizer", self.directory, self.encoder.trust_remote_code)

    def preprocess(self, request: Request) -> EncodedRequest:
        return self.encoder.encode(request)

    def postprocess(self, encoded: EncodedRequest, outputs: list[Arrays]) -> Response:
        tokens: list[int] = []
        for span, window_outputs in zip(encoded.context, outputs, strict=True):
            frame_count = round(span.length / self.encoder.samples_per_frame)
            left, right = (
                round(margin / span.length * frame_count) for margin in (span.left_margin, span.right_margin)
            )
            tokens += window_outputs["logits"][left : frame_count - right].argmax(-1).tolist()
        # Skipping special tokens would remove the blanks that separate repeated letters.
        return {"text": self.tokenizer.decode(tokens, skip_special_tokens=False)}
