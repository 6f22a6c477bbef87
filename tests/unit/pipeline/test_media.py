"""Decoding of image and audio files."""

import numpy as np
import pytest
import soundfile
from PIL import Image

from exporters.pipeline.media import get_media_path, load_audio, load_image
from exporters.pipeline.request import Request, RequestError

GRADIENT = np.tile(np.arange(256), (4, 1))
EXIF_ORIENTATION = 274
HIGH_DEPTH_GRADIENTS = {
    "16-bit.png": (GRADIENT * 257).astype("<u2"),
    "16-bit.tiff": (GRADIENT * 257).astype("<u2"),
    "16-bit-big-endian.tiff": (GRADIENT * 257).astype(">u2"),
    "16-bit.pgm": (GRADIENT * 257).astype("<u2"),
    "32-bit.tiff": GRADIENT.astype(np.int32),
    "unit-range.tiff": (GRADIENT / 255).astype(np.float32),
    "byte-range.tiff": GRADIENT.astype(np.float32),
}


@pytest.mark.parametrize("filename", HIGH_DEPTH_GRADIENTS)
def test_load_image_scales_high_bit_depth_gradient_to_8_bits(tmp_path, filename):
    Image.fromarray(HIGH_DEPTH_GRADIENTS[filename]).save(tmp_path / filename)
    np.testing.assert_array_equal(load_image(str(tmp_path / filename)), np.dstack([GRADIENT] * 3))
    np.testing.assert_array_equal(load_image(str(tmp_path / filename), 1), GRADIENT)


def test_load_image_does_not_stretch_dark_16_bit_image(tmp_path):
    Image.fromarray(GRADIENT.astype(np.uint16)).save(tmp_path / "dark.png")
    assert np.max(load_image(str(tmp_path / "dark.png"))) == 0


def test_load_image_inverts_16_bit_tiff_in_which_white_is_zero(tmp_path):
    Image.fromarray((GRADIENT * 257).astype(np.uint16)).save(tmp_path / "scan.tiff", tiffinfo={262: 0})
    np.testing.assert_array_equal(load_image(str(tmp_path / "scan.tiff"), 1), 255 - GRADIENT)


@pytest.mark.parametrize("value", [-1, 4000, np.nan])
def test_load_image_rejects_float_pixels_of_unknown_scale(tmp_path, value):
    Image.fromarray(np.full((4, 4), value, np.float32)).save(tmp_path / "depth.tiff")
    with pytest.raises(RequestError, match="scale is unknown"):
        load_image(str(tmp_path / "depth.tiff"))


@pytest.mark.parametrize(
    ("mode", "extension"),
    [("1", "png"), ("L", "png"), ("LA", "png"), ("P", "png"), ("P", "gif"), ("RGBA", "webp"), ("CMYK", "jpg")],
)
@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
def test_load_image_equals_transformers_for_8_bit_modes_with_exif_orientation(tmp_path, mode, extension):
    from transformers import image_utils

    path, exif = str(tmp_path / f"image.{extension}"), Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)).convert(mode).save(path, exif=exif)
    np.testing.assert_array_equal(load_image(path), image_utils.load_image(path))


@pytest.mark.parametrize(("subtype", "file_rate"), [("PCM_U8", 8000), ("PCM_24", 44_100), ("FLOAT", 16_000)])
def test_load_audio_returns_mean_of_channels_at_requested_rate(tmp_path, subtype, file_rate):
    path, tone = str(tmp_path / "tone.wav"), np.sin(np.arange(3 * file_rate) * 2 * np.pi * 440 / file_rate)
    soundfile.write(path, np.stack([0.8 * tone, 0.2 * tone], 1), file_rate, subtype)
    expected = 0.5 * np.sin(np.arange(48_000) * 2 * np.pi * 440 / 16_000)
    samples = load_audio(path, 16_000)
    np.testing.assert_allclose(samples[50:-50], expected[50:-50], atol=0.02)
    np.testing.assert_array_equal(load_audio(path, 16_000, max_samples=16_000), samples[:16_000])


def test_load_audio_rejects_nan_samples(tmp_path):
    soundfile.write(tmp_path / "nan.wav", np.full(100, np.nan), 16_000, "FLOAT")
    with pytest.raises(RequestError, match="NaN"):
        load_audio(str(tmp_path / "nan.wav"), 16_000)


@pytest.mark.parametrize("load", [load_image, lambda path: load_audio(path, 16_000)])
def test_loaders_name_damaged_file_and_do_not_quote_text(tmp_path, load):
    (tmp_path / "damaged.bin").write_bytes(b"not media")
    with pytest.raises(RequestError, match=r"damaged\.bin.* is damaged"):
        load(str(tmp_path / "damaged.bin"))
    with pytest.raises(RequestError, match=r"^is not the path of an existing file$"):
        load("a private text " * 100)


def test_get_media_path_rejects_pair():
    with pytest.raises(RequestError, match="not one path"):
        get_media_path(Request(("first.png", "second.png")))
