"""Decode image and audio files, and load their processors."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .request import Request, RequestError

TIFF_BITS_PER_SAMPLE, TIFF_PHOTOMETRIC_INTERPRETATION = 258, 262
TIFF_WHITE_IS_ZERO = 0
_IMPORT_LOCK = threading.Lock()
"""The lazy imports of transformers are not thread-safe."""


def load_processor(auto_class_name: str, directory: Path | str, trust_remote_code: bool) -> Any:
    """Load an image processor, a feature extractor or a tokenizer with that auto class of transformers."""
    options = {"backend": "pil"} if auto_class_name == "AutoImageProcessor" else {}
    with _IMPORT_LOCK:
        import transformers

        auto_class = getattr(transformers, auto_class_name)
        return auto_class.from_pretrained(directory, trust_remote_code=trust_remote_code, **options)


def get_media_path(request: Request) -> str:
    if len(request.sources) != 1:
        raise RequestError("is not one path: this model takes one image or audio file per row")
    return request.sources[0]


def load_image(path: str, channel_count: int = 3) -> Any:
    """Return an 8-bit PIL image with its EXIF orientation applied: RGB if `channel_count` is 3, otherwise grayscale.

    An alpha channel is dropped without compositing, as in transformers' pipelines.
    """
    from PIL import Image, ImageOps

    with _translate_decode_errors(path), Image.open(path) as source:
        image = ImageOps.exif_transpose(source)
        if image.mode.startswith(("I", "F")):  # `convert` would clip these modes at 255.
            image = Image.fromarray(_scale_to_8_bits(np.asarray(image), source))
        elif image.mode == "P":  # Avoids Pillow's warning about a palette with transparency.
            image = image.convert("RGBA")
        return image.convert("RGB" if channel_count == 3 else "L")


def _scale_to_8_bits(pixels: Any, source: Any) -> Any:
    if source.mode.startswith("I;16") or (source.mode, source.format) == ("I", "PPM"):
        tags = getattr(source, "tag_v2", {})
        pixels = (pixels >> (tags.get(TIFF_BITS_PER_SAMPLE, (16,))[0] - 8)).astype(np.uint8)
        return 255 - pixels if tags.get(TIFF_PHOTOMETRIC_INTERPRETATION) == TIFF_WHITE_IS_ZERO else pixels
    if not (pixels.min() >= 0 and pixels.max() <= 255):
        raise RequestError(
            "has signed or 32-bit pixels outside 0 to 255, so their scale is unknown: "
            "save the image with unsigned 8-bit or 16-bit pixels"
        )
    is_unit_range = source.mode == "F" and pixels.max() <= 1
    return (np.rint(pixels * 255) if is_unit_range else pixels).astype(np.uint8)


def load_audio(path: str, sampling_rate: int, max_samples: int | None = None) -> Any:
    """Return at most `max_samples` mono float32 samples at `sampling_rate`. The rest of the file is not decoded."""
    import soundfile

    with _translate_decode_errors(path), soundfile.SoundFile(path) as audio:
        file_rate = audio.samplerate
        # One more second is read as context for the resampling filter.
        frame_count = -1 if max_samples is None else math.ceil(max_samples / sampling_rate + 1) * file_rate
        samples = audio.read(frame_count, "float32", always_2d=True).mean(1)
    if not np.isfinite(samples).all():
        raise RequestError("has audio samples that are NaN or infinite")
    if file_rate != sampling_rate and samples.size:
        from scipy.signal import resample_poly

        samples = resample_poly(samples, sampling_rate, file_rate)
    return samples[:max_samples]


@contextlib.contextmanager
def _translate_decode_errors(path: str) -> Iterator[None]:
    # The value may be a text, so the message does not quote it. `Path.is_file` raises an error for a long one.
    if not os.path.isfile(path):  # noqa: PTH113
        raise RequestError("is not the path of an existing file")
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # Each format's decoder raises different exception types.
        raise RequestError(
            f"({Path(path).name}) is damaged or does not match its extension: {type(error).__name__}"
        ) from error
