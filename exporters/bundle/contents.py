"""Writes the engine-independent files of a bundle, and creates the sample rows that verify the finished bundle."""

import json
import shutil
from collections.abc import Collection
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from exporters.cache.store import MANIFEST_FILENAME
from exporters.pipeline.batch_limits import BatchLimits, group_windows
from exporters.pipeline.decoding import CHECK_STEP_COUNT, move_padding
from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.rows import parse_row
from exporters.pipeline.settings import SETTINGS_FILENAME, PipelineOptions
from exporters.spec import Arrays

CODE_DIRECTORY_NAME = "request_pipeline"
"""Not `pipeline`, which would shadow a user's module of that name once the bundle is on `sys.path`."""
PREPROCESSOR_DIRECTORY_NAME = "preprocessor"
SAMPLE_COUNT = 4
LIBRARIES_BY_MODALITY = {
    "text": (),
    "vision": ("transformers", "pillow"),
    "speech": ("transformers", "soundfile", "scipy"),
}
UNICODE_SAMPLE_TEXT = "Ünïcode, CAPITALS & 3.14 \N{EM DASH} 你好!"


class BundleContents(NamedTuple):
    model_settings: dict[str, Any]
    """The value of `model` in bundle.json."""
    libraries: list[str]
    """The distributions that the pipeline needs."""
    rows: list[Any]
    """Synthetic rows. They have no user data, because the bundle stores their `inputs`."""
    inputs: Arrays
    """One batch of `rows`."""
    output_names: tuple[str, ...]
    """As in `PipelineTask`."""


def write_pipeline_files(
    bundle_directory: Path,
    scratch_directory: Path,
    pipeline_directory: Path,
    options: PipelineOptions,
    input_names: Collection[str],
) -> BundleContents:
    """Copy predict.py, the pipeline's code and `pipeline_directory` to `bundle_directory`.

    The copy gives only `input_names`, because an ONNX file can lack some of its tokenizer's inputs.
    """
    shutil.copyfile(Path(__file__).with_name("predict.py"), bundle_directory / "predict.py")
    _copy_files(Path(__file__).parents[1] / "pipeline", bundle_directory / CODE_DIRECTORY_NAME, "*.py")
    preprocessor_directory = bundle_directory / PREPROCESSOR_DIRECTORY_NAME
    _copy_files(pipeline_directory, preprocessor_directory, "*")
    _select_inputs(preprocessor_directory / SETTINGS_FILENAME, input_names)
    pipeline = Pipeline(preprocessor_directory, options)
    settings = pipeline.settings
    model_settings = {
        "task": settings["task"],
        "modality": settings["modality"],
        "inputs": settings["input_names"],
        "options": options._asdict(),
    }
    rows = _create_sample_rows(pipeline, scratch_directory)
    windows = [encoded.windows[0] for encoded in pipeline.preprocess(map(parse_row, rows))]
    batches = group_windows(settings, options, windows, BatchLimits(len(windows)))
    inputs = pipeline.collate([windows[index] for index in batches[-1]])
    if settings["task"] == "generation":
        model_settings["start_token"] = settings["task_settings"]["start_token"]
        if model_settings["start_token"] is None:  # The steps of the load-time check must fit the model's positions.
            max_length = settings["task_settings"]["max_positions"] - CHECK_STEP_COUNT
            inputs = {name: values[:, :max_length] for name, values in move_padding(inputs).items()}
    return BundleContents(model_settings, _list_libraries(pipeline), rows, inputs, pipeline.task.output_names)


def _copy_files(source_directory: Path, output_directory: Path, pattern: str) -> None:
    """Copy the files that match `pattern`, recursively. Unlike `copytree`, do not copy a directory's permissions."""
    for source_path in source_directory.rglob(pattern):
        if source_path.is_file() and source_path.name != MANIFEST_FILENAME:
            output_path = output_directory / source_path.relative_to(source_directory)
            output_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_path, output_path)


def _select_inputs(settings_path: Path, input_names: Collection[str]) -> None:
    settings = json.loads(settings_path.read_bytes())
    if "attention_mask" in settings["input_names"] and "attention_mask" not in input_names:
        settings["allows_padding"] = False
    settings["input_names"] = [name for name in settings["input_names"] if name in input_names]
    settings_path.write_text(json.dumps(settings, indent=1), "utf-8")


def _list_libraries(pipeline: Pipeline) -> list[str]:
    settings = pipeline.settings
    libraries = ["numpy", *LIBRARIES_BY_MODALITY[settings["modality"]]]
    if (pipeline.directory / "tokenizer.json").is_file():
        libraries.append("tokenizers")
    elif settings["modality"] == "text":
        libraries += ["transformers", "sentencepiece"]
    generates_chat = settings["task"] == "generation" and settings["task_settings"]["chat_template"] is not None
    if generates_chat or (settings["modality"] == "text" and settings["encoder"]["chat"]):
        libraries.append("jinja2")
    return libraries


def _create_sample_rows(pipeline: Pipeline, scratch_directory: Path) -> list[Any]:
    modality, rng = pipeline.settings["modality"], np.random.default_rng(0)
    lines = [
        UNICODE_SAMPLE_TEXT,
        *resources.files("exporters.data").joinpath("text/check.txt").read_text("utf-8").splitlines(),
    ]
    rows: list[Any] = []
    for row_index in range(pipeline.options.fixed_batch_size or SAMPLE_COUNT):
        text = lines[row_index % len(lines)]
        if modality == "vision":
            from PIL import Image

            rows.append(str(scratch_directory / f"{row_index}.png"))
            image = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8))
            image.resize((160 + 16 * row_index, 120), Image.Resampling.BICUBIC).save(rows[-1])
        elif modality == "speech":
            import soundfile

            rows.append(str(scratch_directory / f"{row_index}.wav"))
            soundfile.write(rows[-1], rng.normal(0, 0.1, 16_000), 16_000)
        elif pipeline.settings["task"] in ("score", "question_answering"):
            rows.append(["Who?", text])
        else:
            rows.append(text)
    return rows
