"""Sweep, which holds all options of a run, and the option groups that belong to no engine or workload."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from benchmark.core.config import TARGET_ERROR, Config
from benchmark.core.errors import UsageError
from benchmark.core.options import Options, define_switch, option
from benchmark.core.redaction import RedactedString, get_unredacted
from benchmark.core.tags import validate_tags
from exporters.models.layout import is_onnx_file
from exporters.spec import Device, Precision

MODEL, DATA, ENGINE, GRID = "models", "data", "engines", "grid"
TIMING, OUTPUT, RUN = "timing and checks", "output", "running"
"""The titles of the sections of `--help`."""
MAX_ROUNDS = 100
DEFAULT_THRESHOLD = 0.1
ALL, SEARCH, TIMING_SAMPLE, HELD_OUT = "all", "search", "timing", "held_out"

OptionsT = TypeVar("OptionsT", bound=Options)


def normalize_model_name(raw_name: str) -> str:
    """Return the same name for `dir`, `dir/` and `./dir`.

    `get_unredacted` recovers the original spelling, which in the last two cases can only denote a directory.
    """
    if isinstance(raw_name, RedactedString) or "://" in raw_name:
        return raw_name
    name = Path(raw_name).as_posix()
    return raw_name if name == raw_name else RedactedString.from_values(name, raw_name)


@dataclass(frozen=True)
class ModelOptions(Options):
    """The models to measure, and how to load them."""

    # fmt: off
    models: tuple[str, ...] = option(MODEL, str, ("bert-base-cased", "roberta-base", "gpt2"),
        "Hugging Face ids, local directories or ONNX files", short="-m", metavar="MODEL")
    reference: str | None = option(MODEL, str, None,
        "the checkpoint that the ONNX files among -m are validated and ranked against", metavar="MODEL")
    model_class: str | None = option(MODEL, str, None,
        "transformers class that selects the head, such as AutoModelForMaskedLM (default: the checkpoint's task head)",
        metavar="CLASS")
    force_num_layers: int | None = option(MODEL, int, None, "use this many layers", limits=(1, 1000))
    random_weights: bool = define_switch(MODEL, "seeded random weights; downloads only the config and tokenizer")
    revision: str | None = option(MODEL, str, None, "hub branch, tag or commit", metavar="REF")
    trust_remote_code: bool = define_switch(MODEL, "run Python code that comes with the model")
    components: tuple[str, ...] | None = option(MODEL, str, None,
        "also measure these submodules in isolation; with no names, the encoder and the decoder",
        many=True, bare=(), metavar="NAME")
    cache_dir: str | None = option(MODEL, str, None, "download directory (default: Hugging Face's)",
        short="-c", metavar="DIR")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_frozen_field("models", tuple(dict.fromkeys(map(normalize_model_name, self.models))))
        self._set_frozen_field("reference", self.reference and normalize_model_name(self.reference))
        has_onnx_file = any(map(is_onnx_file, self.models))
        if self.reference and (not has_onnx_file or is_onnx_file(self.reference)):
            raise UsageError("--reference names a checkpoint, for the ONNX files among -m to be checked against")
        for name in ("random_weights", "force_num_layers", "components"):
            if has_onnx_file and name in self.get_non_default_values():
                raise UsageError(f"--{name} needs a checkpoint, and -m names an ONNX file")
        if self.model_class and not re.fullmatch(r"AutoModel\w*|SentenceTransformer|CrossEncoder", self.model_class):
            raise UsageError(f"--model_class takes one of transformers' AutoModel classes, not {self.model_class}")

    def check_models(self) -> None:
        """Validate `models` against this host's directories.

        Call for new runs only: a resumed run keeps its options.
        """
        for name in self.models:
            is_dir = isinstance(name, RedactedString) or os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112
            if self.revision and is_dir:
                raise UsageError(f"--revision is for models on the hub, and {name} is a directory: omit one of them")


@dataclass(frozen=True)
class DatasetOptions(Options):
    """The user's evaluation and calibration data."""

    # fmt: off
    data: str | None = option(DATA, str, None,
        "score and time on these rows: a CSV, JSON, Parquet, xlsx, CoNLL or text file, or a directory",
        metavar="PATH")
    text_column: tuple[str, ...] = option(DATA, str, (), "the text column, or two for a pair (default: inferred)",
        metavar="NAME")
    label_column: str | None = option(DATA, str, None, "the label column, or none (default: inferred)", metavar="NAME")
    data_rows: int = option(DATA, int, 1000, "maximum row count, sampled with a fixed seed", limits=(1, 100_000))
    batching: tuple[str, ...] = option(DATA, str, (),
        "one or more of %(choices)s (default: sorted, and arrival with --request_rate)",
        choices=("sorted", "arrival", "packed"), metavar="ORDER")
    data_part: str = option(DATA, str, ALL, "split the rows as tune does, and score one part",
        choices=(ALL, SEARCH, TIMING_SAMPLE, HELD_OUT))
    calibration_data: str | None = option(DATA, str, None,
        "calibrate low precisions on these rows, which are then never scored", metavar="PATH")
    prompt: tuple[str, ...] = option(DATA, str, (),
        "a prefix for every text, or one each for queries and documents (default: the checkpoint's)",
        metavar="TEXT", is_verbatim=True)
    request_rate: tuple[float, ...] = option(DATA, float, (),
        "time single requests that arrive at random, this many per second; -b is then the largest batch",
        limits=(0.001, 1_000_000_000), metavar="R")
    max_batch_tokens: tuple[int, ...] = option(DATA, int, (0,),
        "with --request_rate: the token limit of a batch; 0 is the device's default", limits=(0, 1 << 30))
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.text_column) > 2:
            raise UsageError("--text_column takes one name, or two for a pair")
        if len(self.prompt) > 2:
            raise UsageError("--prompt takes one prefix, or two: one for queries and one for documents")
        options_without_data = ("prompt", "calibration_data", "text_column") if self.calibration_data else ("prompt",)
        for name in self.get_non_default_values():
            if not self.data and name not in options_without_data:
                raise UsageError(f"--{name} needs --data")
        if self.max_batch_tokens != (0,) and not self.request_rate:
            raise UsageError("--max_batch_tokens needs --request_rate")
        if self.request_rate and "sorted" in self.batching:
            raise UsageError("--request_rate serves requests as they arrive, so it cannot take --batching sorted")

    @property
    def effective_batching(self) -> tuple[str, ...]:
        return self.batching or (("arrival",) if self.request_rate else ("sorted",))


@dataclass(frozen=True)
class ComputeOptions(Options):
    """The precisions and the device, for every engine."""

    # fmt: off
    precision: tuple[Precision, ...] = option(ENGINE, str, (Precision.FP32,), "one or more of %(choices)s",
        short="-p", choices=tuple(Precision), metavar="P")
    target_error: tuple[float, ...] = option(ENGINE, float, (TARGET_ERROR,),
        "for -p mixed: the maximum relative error", limits=(0.0001, 1))
    int8_recipe: tuple[str, ...] = option(ENGINE, str, ("per_token",),
        "one or both of %(choices)s; per_tensor is the conventional, less accurate recipe",
        choices=("per_token", "per_tensor"), metavar="RECIPE")
    use_gpu: bool = define_switch(ENGINE, "run on the GPU", short="-g")
    device_id: int = option(ENGINE, int, 0, "GPU index", limits=(0, 255))
    disable_cuda_graph: bool = define_switch(ENGINE, "do not replay CUDA graphs, in the engines that can")
    tf32: bool = define_switch(ENGINE, "allow TF32 arithmetic on NVIDIA GPUs, in every engine")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_frozen_field("precision", tuple(map(Precision, self.precision)))
        if self.target_error != (TARGET_ERROR,) and Precision.MIXED not in self.precision:
            raise UsageError("--target_error needs -p mixed")

    def get_recipes(self, precision: str) -> tuple[str, ...]:
        return self.int8_recipe if precision == Precision.INT8 else ("",)

    def get_target_errors(self, precision: Precision) -> tuple[float, ...]:
        return self.target_error if precision == Precision.MIXED else (0.0,)

    def assign_device(self, config: Config, device: str) -> Config:
        """Return a copy of `config` on `device`, with `device_id` and `tf32` set where they apply to that device."""
        device_id = 0 if device == Device.CPU else self.device_id
        return replace(config, device=device, device_id=device_id, tf32=self.tf32 and device == Device.CUDA)


@dataclass(frozen=True)
class GridOptions(Options):
    """The shapes, thread counts and input counts to measure."""

    # fmt: off
    batch_sizes: tuple[int, ...] = option(GRID, int, (1,), "0 exports and checks without timing",
        short="-b", limits=(0, 65_536))
    sequence_lengths: tuple[int, ...] = option(GRID, int, (4, 8, 16, 32, 64, 128, 256),
        "tokens; frames for wav2vec2; unused by vision models; with --data, the truncation length",
        short="-s", limits=(1, 1_048_576))
    num_threads: tuple[int, ...] = option(GRID, int, (0,), "0 is every physical core that this process may use",
        short="-n", limits=(0, 1024))
    instances: tuple[int, ...] = option(GRID, int, (1,), "concurrent instances, each with -n threads on separate cores",
        limits=(1, 256))
    speculative_tokens: tuple[int, ...] = option(GRID, int, (0,),
        "with --generate: draft up to this many tokens by prompt lookup, and verify them in one step; 0 is off",
        limits=(0, 64))
    input_counts: tuple[int, ...] | None = option(GRID, int, None,
        "1: token ids; 2: and a mask; 3: and token types (default: all for a model with a task, else 1)",
        short="-i", many=True, limits=(1, 3))
    # fmt: on


@dataclass(frozen=True)
class TimingOptions(Options):
    """How each cell is timed and checked."""

    mutually_exclusive = (("test_times", "target_ci"),)

    # fmt: off
    test_times: int | None = option(TIMING, int, None,
        "exactly this many timed calls per cell (default: depends on the latency)",
        short="-t", limits=(1, 1_000_000))
    rounds: int | None = option(TIMING, int, None,
        "fresh processes for each Config (default: 4, and 6 to 16 with --baseline_python)", limits=(1, MAX_ROUNDS))
    target_ci: float | None = option(TIMING, float, None,
        "add rounds, up to 12, until each interval is within this fraction of its median", limits=(0.001, 1))
    baseline_python: str | None = option(TIMING, str, None,
        "also run every Config in this Python's environment, interleaved, and exit 1 on a regression", metavar="PYTHON")
    threshold: float = option(TIMING, float, DEFAULT_THRESHOLD,
        "minimum slowdown against the baseline that is a regression", limits=(0.001, 1))
    timeout: float = option(TIMING, float, 1800.0,
        "seconds allowed for one export, load, burst or check, or to wait for a stopped run", limits=(0.1, 604_800))
    tolerance: float | None = option(TIMING, float, None,
        "maximum relative error for status ok (default: depends on the precision)", limits=(0, 1000))
    validate_onnx: bool = define_switch(TIMING, "also check edge shapes and each intermediate graph", short="-v")
    profile: bool = define_switch(TIMING, "add an untimed pass that records time by operator, and a trace")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.test_times and self.rounds and self.rounds > self.test_times:
            raise UsageError(f"-t {self.test_times} cannot be split over --rounds {self.rounds}")
        if self.threshold != DEFAULT_THRESHOLD and not self.baseline_python:
            raise UsageError("--threshold needs --baseline_python; to evaluate against stored results, use compare")


@dataclass(frozen=True)
class OutputOptions(Options):
    """Where the results are written, and what is printed."""

    # fmt: off
    output_dir: str = option(OUTPUT, str, "csv", "directory for the results", metavar="DIR")
    fusion_csv: str | None = option(OUTPUT, str, None, "append operator counts to this file",
        short="-f", metavar="FILE")
    detail_csv: str | None = option(OUTPUT, str, None, "append one row per cell to this file",
        short="-d", metavar="FILE")
    result_csv: str | None = option(OUTPUT, str, None, "append the summary to this file", short="-r", metavar="FILE")
    record: str | None = option(OUTPUT, str, None, "write the raw record to this new file", metavar="FILE")
    format: str = option(OUTPUT, str, "table", "what to print", choices=("table", "json", "phoronix"))
    verbose: bool = define_switch(OUTPUT, "show the libraries' log messages, and tracebacks")
    tag: tuple[str, ...] = option(OUTPUT, str, (), "label the run, for instance with commit=1a2b3c4",
        metavar="KEY=VALUE", is_repeatable=True)
    # fmt: on

    def __post_init__(self) -> None:
        if isinstance(self.tag, dict):  # A Python dict or a TOML table.
            self._set_frozen_field("tag", [f"{key}={value}" for key, value in self.tag.items()])
        if self.tag == []:
            self._set_frozen_field("tag", ())
        super().__post_init__()
        self._set_frozen_field("tag", validate_tags(self.tag))


@dataclass(frozen=True)
class RunOptions(Options):
    """The artifact cache, and where and whether the run executes."""

    # fmt: off
    onnx_dir: str = option(RUN, str, "onnx_models", "the artifact cache directory", metavar="DIR")
    cache_limit_gb: float = option(RUN, float, 20.0,
        "after a run adds to the cache, evict the least recently used artifacts down to this size",
        limits=(0, 1_000_000))
    overwrite: bool = define_switch(RUN, "query the hub for the latest revision, and rebuild every artifact")
    resume: str | None = option(RUN, str, None, "finish the run in this record", metavar="RECORD")
    cluster: str | None = option(RUN, str, None, "run on the workers of this Dask scheduler", metavar="ADDRESS")
    dry_run: bool = define_switch(RUN, "list the cells and stop")
    # fmt: on


CORE_GROUPS = (ModelOptions, DatasetOptions, ComputeOptions, GridOptions, TimingOptions, OutputOptions, RunOptions)
"""The types of Sweep's first fields, in the same order."""


@dataclass(frozen=True)
class Sweep:
    """All options of one run. Each group validates its own options; Sweep checks for conflicts between groups."""

    model: ModelOptions
    dataset: DatasetOptions
    compute: ComputeOptions
    grid: GridOptions
    timing: TimingOptions
    output: OutputOptions
    run: RunOptions
    extensions: tuple[Options, ...]
    """The option groups of engines and workloads. `get_options` finds one by its type."""

    def __post_init__(self) -> None:
        for name, value in (("input_counts", self.grid.input_counts), ("components", self.model.components)):
            if value is not None and self.dataset.data:
                raise UsageError(f"--data runs the whole model on all its inputs, so omit --{name}")
        if self.model.components is not None and self.dataset.calibration_data:
            raise UsageError("--calibration_data is for the whole model, so omit --components")
        if self.dataset.request_rate and 0 in self.grid.batch_sizes:
            raise UsageError("with --request_rate, -b is the largest batch, so it must be at least 1")

    @property
    def groups(self) -> tuple[Options, ...]:
        return self.model, self.dataset, self.compute, self.grid, self.timing, self.output, self.run, *self.extensions

    @property
    def effective_sequence_lengths(self) -> tuple[int, ...]:
        """The sequence lengths of the grid. With `--data` and no `-s` this is (0,), which means no truncation."""
        lengths = self.grid.sequence_lengths
        return (0,) if self.dataset.data and lengths == GridOptions.sequence_lengths else lengths

    def get_options(self, group_type: type[OptionsT]) -> OptionsT:
        """Return the option group of type `group_type`, or one with default values if the sweep has none."""
        return next((group for group in self.groups if isinstance(group, group_type)), None) or group_type()

    def get_non_default_values(self) -> dict[str, Any]:
        """Return the options of all groups that differ from their defaults, by name."""
        return {name: value for group in self.groups for name, value in group.get_non_default_values().items()}

    def replace_revision(self, revision: str) -> "Sweep":
        """Return a copy that loads the hub revision `revision`, or the default revision if it is empty."""
        return replace(self, model=replace(self.model, revision=revision or None))

    def to_stored_dict(self) -> dict[str, Any]:
        """Return the non-default options for the record.

        Directories keep their original spelling, so that they are not mistaken for hub ids.
        """
        options = self.get_non_default_values()
        if "models" in options:
            options["models"] = [get_unredacted(name) for name in self.model.models]
        if self.model.reference:
            options["reference"] = get_unredacted(self.model.reference)
        return options
