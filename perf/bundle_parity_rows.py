"""Seeded, varied inputs for `perf.bundle_parity`. Every tenth is longer than a model's window."""

import random
import shutil
import subprocess
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from PIL import Image, ImageDraw

from exporters.data.columns import AUDIO_SUFFIXES

ROW_COUNT = 50
LONG_ROW_INTERVAL = 10
SENTENCES = [
    line
    for name in ("calibration", "check", "search")
    for line in resources.files("exporters.data").joinpath(f"text/{name}.txt").read_text("utf-8").splitlines()
]
EDGE_CASE_TEXTS = [
    "  Leading and trailing whitespace. \n",
    "Ünïcode, CAPITALS & 3.14 \N{EM DASH} 你好! \N{GRINNING FACE}",
    "ok",
    "A tab\there, and\n\ntwo line breaks.",
    'Quotes " and \\ and {{ braces }} and <b>markup</b>.',
    "Cafe\N{COMBINING ACUTE ACCENT}\N{NO-BREAK SPACE}au lait isn't what I 'd order , is it ?",
]
PEOPLE = ["Angela Merkel", "Søren Kierkegaard", "Ngozi Okonjo-Iweala", "Tom O'Neill", "José Saramago", "Li Na"]
COMPANIES = ["Siemens", "the United Nations", "AT&T", "Goldman Sachs", "Hugging Face"]
CITIES = ["Zürich", "New York", "São Paulo", "Ouagadougou", "Kyoto", "St. Petersburg", "Oslo"]
INSTRUCTIONS = ["Summarize: ", "Translate to German: ", "Is this about science? ", "", "Write a title for this. "]
IMAGE_FORMATS = [("RGB", "jpg"), ("RGB", "png"), ("RGBA", "png"), ("L", "jpg"), ("P", "gif")]
IMAGE_FORMATS += [("CMYK", "jpg"), ("LA", "png"), ("RGB", "webp"), ("1", "bmp"), ("RGB", "tiff")]
EXIF_ORIENTATION = 274
VOICES = ["en-us", "en-gb", "en-us+f3"]


def is_long_row(index: int) -> bool:
    return index % LONG_ROW_INTERVAL == LONG_ROW_INTERVAL - 1


def make_texts(_directory: Path) -> list[str]:
    rng = random.Random(0)
    texts = [
        " ".join(rng.sample(SENTENCES, rng.randint(30, 60) if is_long_row(index) else rng.randint(1, 3)))
        for index in range(ROW_COUNT)
    ]
    return EDGE_CASE_TEXTS + texts[len(EDGE_CASE_TEXTS) :]


def make_pairs(directory: Path) -> list[list[str]]:
    texts = make_texts(directory)
    return [[" ".join(text.split()[:6]), texts[index - index % 2 * 10]] for index, text in enumerate(texts)]


def make_entity_texts(directory: Path) -> list[str]:
    return [context for _, context in make_questions(directory)]


def make_questions(directory: Path) -> list[list[str]]:
    """Return [question, context] pairs. The answer is at a random position of the context, or at its end."""
    rng, rows = random.Random(0), []
    for index, text in enumerate(make_texts(directory)):
        person, company, city = map(rng.choice, (PEOPLE, COMPANIES, CITIES))
        sentences = text.split(". ")
        position = rng.randint(0, len(sentences)) if index % 4 == 1 else len(sentences)
        sentences.insert(position, f"{person} joined {company} in {city} in {1970 + index}")
        questions = [f"Who joined {company}?", f"Where did {person} join {company}?", f"When did {person} join?"]
        rows.append([rng.choice(questions), ". ".join(sentences)])
    return rows


def make_masked_texts(directory: Path) -> list[str]:
    """Return texts with a mask among their first 100 words. Some have two masks."""
    rng, rows = random.Random(0), []
    for index, text in enumerate(make_texts(directory)):
        words = text.split(" ")
        for _ in range(1 + (index % 7 == 6)):
            words.insert(rng.randint(0, min(len(words), 100)), "[MASK]")
        rows.append(" ".join(words))
    return rows


def make_instructions(directory: Path) -> list[str]:
    rng = random.Random(0)
    return [rng.choice(INSTRUCTIONS) + text for text in make_texts(directory)]


def make_chats(directory: Path) -> list[Any]:
    """Return plain texts, and chats with a system message or with earlier turns."""
    histories = [
        [],
        [{"role": "system", "content": "Answer in one word."}],
        [{"role": "user", "content": "My name is Ada."}, {"role": "assistant", "content": "Hello, Ada."}],
    ]
    return [
        [*histories[index % 3], {"role": "user", "content": text}] if index % 2 else text
        for index, text in enumerate(make_instructions(directory))
    ]


def write_images(directory: Path) -> list[str]:
    """Write drawings in several sizes, color modes, file formats and EXIF orientations."""
    rng, paths = np.random.default_rng(0), []
    for index in range(ROW_COUNT):
        size = (2400, 1600) if is_long_row(index) else tuple(rng.integers(20, 700, 2).tolist())
        image = Image.fromarray(rng.integers(0, 256, (3, 4, 4), np.uint8)).resize(size)
        draw = ImageDraw.Draw(image)
        for _ in range(rng.integers(1, 30)):
            corners = np.sort(rng.integers(0, size, (2, 2)), axis=0).ravel().tolist()
            draw_shape = draw.ellipse if index % 3 else draw.rectangle
            draw_shape(corners, fill=tuple(rng.integers(0, 256, 4).tolist()))
        mode, extension = IMAGE_FORMATS[index % len(IMAGE_FORMATS)]
        exif = Image.Exif()
        exif[EXIF_ORIENTATION] = index % 8 + 1
        paths.append(str(directory / f"{index}.{extension}"))
        image.convert(mode).save(paths[-1], exif=exif)
    return paths


def find_clips(directory: Path) -> list[str]:
    return sorted(str(path) for path in directory.iterdir() if path.suffix.lower() in AUDIO_SUFFIXES)[:ROW_COUNT]


def synthesize_clips(directory: Path) -> list[str]:
    """Write speech with espeak-ng, as mono WAV and stereo FLAC files at 22,050 Hz."""
    if not shutil.which("espeak-ng"):
        raise RuntimeError("espeak-ng is not installed: install it, or pass --clips DIRECTORY")
    rng, paths = random.Random(0), []
    for index in range(ROW_COUNT):
        path, text = directory / f"{index}.wav", " ".join(rng.sample(SENTENCES, 7 if is_long_row(index) else 1))
        options = ["-v", rng.choice(VOICES), "-s", str(rng.randint(130, 170)), "-w", str(path)]
        subprocess.run(["espeak-ng", *options, text], check=True)
        if index % 3 == 0:
            samples, sampling_rate = soundfile.read(path)
            path = path.with_suffix(".flac")
            soundfile.write(path, np.stack([samples, 0.5 * samples], 1), sampling_rate)
        paths.append(str(path))
    return paths
