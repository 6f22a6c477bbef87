"""`Row`, the results of one cell. It declares every column except those of Config and of plug-ins."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import datetime as DateTime
from functools import cached_property
from typing import Any

from benchmark.core.columns import Better, Column, define_column, define_metric, get_columns
from benchmark.core.config import CONFIG_COLUMNS, Config
from benchmark.core.status import Status
from benchmark.results.latency_series import LatencySeries, parse_bursts
from benchmark.results.statistics import CONTENTION_THRESHOLD, get_required_sample_count, supports_percentile
from exporters.spec import Device, Shape

LOWER, HIGHER = Better
PERCENTILES = (90, 95, 99)
PERCENTILE_COLUMNS = {f"latency_{percent}_percentile": percent for percent in PERCENTILES}
UPSTREAM_FIGURES = ("QPS", "average_latency_ms", "latency_variance", *PERCENTILE_COLUMNS)
"""Upstream's measured columns. They are blank in an invalid row, because its readers know no `status`."""
DISTURBED_REASON = "other programs held the cores or the GPU while it was timed: stop them and measure again"
ROUND_VARIANCE_REASON = "latency differs widely from round to round: add --rounds, or set --target_ci"


def _compute_samples_per_second(row: "Row") -> float | None:
    if row.config.request_rate:  # A latency is then that of one request, and includes its wait.
        return None
    return row.average_latency_ms and row.shape.batch_size * 1000 / row.average_latency_ms


# fmt: off
@dataclass(kw_only=True, eq=False)
class Timing:
    """Columns computed from the latency samples."""

    median_latency_ms: float | None = define_metric("The median of the rounds' medians", "ms", LOWER, evidence=True)
    ci_low_ms: float | None = define_metric("The lower bound of the median's 95% interval", "ms", evidence=True)
    ci_high_ms: float | None = define_metric("The upper bound of the median's 95% interval", "ms", evidence=True)
    noisy: bool | None = define_column("The interval extends more than 10% from the median", None)
    noisy_reason: str = define_column("The cause of the noise, and the remedy")
    speedup: float | None = define_metric("Relative to PyTorch eager fp32, same device and threads", better=HIGHER)
    speedup_low: float | None = define_metric("The lower bound of the speed-up's 95% interval")
    speedup_high: float | None = define_metric("The upper bound of the speed-up's 95% interval")
    test_times: int | None = define_metric("The number of timed calls", evidence=True)
    rounds: int | None = define_metric("The number of rounds", evidence=True)
    round_medians_ms: str = define_column("Each round's median")
    bursts_ms: str = define_column(
        "Each burst's median. Bursts after the same `#N` in one model's rows were interleaved")
    control: str = define_column("The control workload that was interleaved with the cell")
    control_ms: float | None = define_metric("The control's time, which shows how fast the host was", "ms")
    control_bursts_ms: str = define_column("The control's time in each burst")
    reused_worker: bool | None = define_column("Several rounds shared one process", None)
    average_latency_ms: float | None = define_metric("The mean of all calls", "ms", LOWER)
    stdev_ms: float | None = define_metric("The standard deviation of all calls", "ms", LOWER, evidence=True)
    latency_variance: float | None = define_metric("The variance of all calls", "ms²", LOWER)
    min_latency_ms: float | None = define_metric("The fastest call", "ms", LOWER)
    max_latency_ms: float | None = define_metric("The slowest call", "ms", LOWER)
    latency_90_percentile: float | None = define_metric("p90; needs at least 30 calls", "ms", LOWER)
    latency_95_percentile: float | None = define_metric("p95; needs at least 60 calls", "ms", LOWER)
    latency_99_percentile: float | None = define_metric("p99; needs at least 300 calls", "ms", LOWER)
    QPS: float | None = define_metric("The batch size over the mean latency", "samples/s", HIGHER,
        derive=_compute_samples_per_second)
    contention: float | None = define_metric("The share of time lost to other programs: median or maximum of rounds")
    probe_ms: float | None = define_metric("The probe time, which releases up to 0.2.0 have instead of the control",
        "ms")
    variables: str = define_column("The environment variables that tuned the engine")


@dataclass(kw_only=True, eq=False)
class Accuracy:
    """Columns from a workload's output check."""

    relative_error: float | None = define_metric("The worst output's error", better=LOWER, steady=True, evidence=True)
    max_abs_diff: float | None = define_metric("That output's maximum absolute difference", better=LOWER, steady=True)
    mean_abs_diff: float | None = define_metric("Its mean absolute difference", better=LOWER, steady=True)
    cosine: float | None = define_metric("Its cosine similarity to the reference", better=HIGHER, steady=True)
    top1_agreement: float | None = define_metric("How often the top logit is the reference's", better=HIGHER,
        steady=True)
    kl_divergence: float | None = define_metric("From fp32's next token, on average, under teacher forcing", "nats",
        LOWER, steady=True, evidence=True)
    checked_items: int | None = define_metric(
        "The number of vectors or tokens checked for the error and `top1_agreement`")
    data_rows: int | None = define_metric("The rows of `--data` that were scored", evidence=True)
    cut_rows: int | None = define_metric("The rows that were truncated")
    task_metric: str = define_column("What the scores measure", evidence=True)
    task_score: float | None = define_metric("This Config's score", evidence=True)
    reference_score: float | None = define_metric("PyTorch fp32's score", evidence=True)
    score_kept: float | None = define_metric("The fraction of that score retained", better=HIGHER, steady=True,
        evidence=True)
    agreement: float | None = define_metric("The share of rows with fp32's decision", "", HIGHER, steady=True,
        evidence=True)
    flips: int | None = define_metric("The rows whose decision differs from fp32's", better=LOWER, steady=True)
    flipped_rows: str = define_column("The row numbers of the first 100 flips")
    embedding_cosine: float | None = define_metric("Mean cosine similarity to fp32's embeddings", better=HIGHER,
        steady=True)
    exact_match: float | None = define_metric("Beside `squad_f1`, the share of answers that equal an accepted one",
        better=HIGHER, steady=True, evidence=True)
    reference_exact_match: float | None = define_metric("That share for PyTorch fp32", evidence=True)


@dataclass(kw_only=True, eq=False)
class Rates:
    """Throughput and token latency columns, which each round reports for its timed steps."""

    items_per_s: float | None = define_metric("Texts, images or requests per second, over all instances", "/s", HIGHER,
        combine=statistics.median, evidence=True)
    ttft_ms: float | None = define_metric("The time to the first token", "ms", LOWER, combine=statistics.median,
        evidence=True)
    token_ms: float | None = define_metric("A request's mean time per token after the first", "ms", LOWER,
        combine=statistics.median, evidence=True)
    tokens_per_s: float | None = define_metric("Decoded tokens per second, over the batch and all instances", "/s",
        HIGHER, combine=statistics.median, evidence=True)
    tokens_per_step: float | None = define_metric("A row's tokens per decode step; above 1 if drafts are accepted", "",
        HIGHER, combine=statistics.median, evidence=True)
    achieved_rate: float | None = define_metric(
        "Responses per second under `--request_rate`; if `overloaded`, the saturation throughput", "/s",
        combine=statistics.median, evidence=True)
    queue_ms: float | None = define_metric("Under load, the median time that a request waits", "ms", LOWER,
        combine=statistics.median, evidence=True)
    preprocess_ms: float | None = define_metric("Under load, the median time to preprocess a request", "ms", LOWER,
        combine=statistics.median, evidence=True)
    model_ms: float | None = define_metric("Under load, the median time of a request's batch in the model", "ms", LOWER,
        combine=statistics.median, evidence=True)
    postprocess_ms: float | None = define_metric("Under load, the median time to postprocess a request", "ms", LOWER,
        combine=statistics.median, evidence=True)


@dataclass(kw_only=True, eq=False)
class Costs:
    """Time and memory columns that the worker measures outside the timed calls."""

    load_s: float | None = define_metric("The time to load the model", "s", LOWER, evidence=True)
    prepare_s: float | None = define_metric("The time to compile or capture for this shape", "s", LOWER, evidence=True)
    first_call_ms: float | None = define_metric("The latency of the first call", "ms", LOWER, evidence=True)
    peak_memory_mb: float | None = define_metric("The worker's peak memory", "MB", LOWER, steady=True, evidence=True)
    peak_gpu_memory_mb: float | None = define_metric("The worker's peak GPU memory", "MB", LOWER, steady=True,
        evidence=True)


@dataclass(kw_only=True, eq=False)
class EngineMetadata:
    """Columns that an engine may report."""

    providers: str = define_column("The execution providers that ran, or `none`", evidence=True)
    provider_share: float | None = define_metric("The share of operators on the requested provider", "", HIGHER,
        steady=True)
    cuda_graph_used: bool | None = define_column("A CUDA graph was replayed", None)
    attention_kernel: str = define_column("The CUDA kernels that fused attentions ran")
    size_mb: float | None = define_metric("The artifact's size on disk, or else the weights'", "MB", LOWER, steady=True)
    note: str = define_column("Other information that affects the measurement")


@dataclass(kw_only=True, eq=False)
class CellMetadata:
    """Columns for the cell's status, its host, and what is known before it is measured."""

    status: Status = define_column("How the cell ended", Status.OK)
    reason: str = define_column("Why it is not `ok`")
    version: str = define_column("The version of the engine's library")
    tolerance: float | None = define_metric("The maximum relative error that is `ok`", evidence=True)
    emulated: bool | None = define_column("The precision is stored in 16 bits, but computed in 32", None)
    modality: str = define_column("`text`, `vision`, `speech`, or for an ONNX file `other`")
    new_tokens: int | None = define_metric(
        "The token count of `--generate`. Latency columns then cover the full request")
    checked_against: str = define_column("The source of the reference outputs, if it is not PyTorch", evidence=True)
    graph_changes: str = define_column("What was added around an ONNX file's operators")
    attention_expected: int | None = define_metric("The attentions in the exported graph")
    attention_fused: int | None = define_metric("The attentions that were fused", better=HIGHER, steady=True)
    fused_operators: int | None = define_metric("All fused operators", better=HIGHER, steady=True)
    fusions_left_out: int | None = define_metric("Residual additions left unfused, because that is faster on the CPU")
    mix: str = define_column("The layer count for each layer format of `mixed`", evidence=True)
    checkpoint: str = define_column("The hub revision, or a hash of the local files")
    artifact: str = define_column("The artifact that the engine loaded", evidence=True)
    versions: str = define_column("The versions of Python and the libraries")
    host: str = define_column("The host's name")
    cpu: str = define_column("The host's CPU")
    gpu: str = define_column("The NVIDIA GPU that the cell ran on")
    host_gpus: str = define_column("Every GPU model in the host")
    seeded_weights: str = define_column(
        "Weights that the checkpoint lacks and that affect the outputs. Never recommended")
    can_generate: bool | None = define_column("The model can generate, and was timed on one forward pass", None)
    datetime: str = define_column("When the cell was last measured")
    run_id: str = define_column("The id of the run", evidence=True)
    unfinished: bool | None = define_column("The run had not reached its end", None)
    tags: str = define_column("The run's `--tag` values")
# fmt: on


@dataclass(kw_only=True, eq=False)
class Row(CellMetadata, EngineMetadata, Costs, Rates, Accuracy, Timing):
    config: Config
    shape: Shape
    extra_columns: dict[str, Any] = field(default_factory=dict)
    """The values of columns that are not built in, such as a plug-in's metrics."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], config: Config | None = None) -> "Row":
        """Create a Row from `values` by column name. None means that the value was not measured."""
        row_fields = {name: value for name, value in values.items() if name in ROW_COLUMNS and value is not None}
        row_fields["status"] = Status(values["status"])
        extra_columns = {name: values[name] for name in values.keys() - BUILT_IN_COLUMNS.keys()}
        shape = Shape(values["batch_size"], values["sequence_length"])
        return cls(config=config or Config.from_dict(values), shape=shape, extra_columns=extra_columns, **row_fields)

    def to_dict(self) -> dict[str, Any]:
        row_fields = {name: getattr(self, name) for name in ROW_COLUMNS} | {"status": self.status.value}
        return self.config.to_dict() | self.shape._asdict() | row_fields | self.extra_columns

    def __getitem__(self, name: str) -> Any:
        """Return the value of the column `name`, or None if the row has no such column."""
        if name in CONFIG_COLUMNS or name in ("model", "batch_order"):
            return getattr(self.config, name)
        if name in SHAPE_COLUMNS:
            return getattr(self.shape, name)
        return getattr(self, name) if name in ROW_COLUMNS else self.extra_columns.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        (vars(self) if name in ROW_COLUMNS else self.extra_columns)[name] = value

    @cached_property
    def latency_series(self) -> LatencySeries:
        """The round and burst medians as numbers. A measured row is assigned them; a loaded row parses them once."""
        round_medians_ms = list(map(float, self.round_medians_ms.split()))
        return LatencySeries(round_medians_ms, parse_bursts(self.bursts_ms), parse_bursts(self.control_bursts_ms))

    @property
    def is_timed(self) -> bool:
        """Whether the row has a reliable latency: it is `ok`, timed and not contended."""
        return self.status is Status.OK and bool(self.median_latency_ms) and not is_contended(self.contention)

    @property
    def latency(self) -> float:
        assert self.median_latency_ms is not None
        return self.median_latency_ms

    @property
    def throughput(self) -> float:
        """Items per second. Results of releases up to 0.2.0 have only `QPS`."""
        return self.items_per_s or self.QPS or self.achieved_rate or 0

    @property
    def has_distinct_throughput(self) -> bool:
        """Whether the throughput can differ from the reciprocal of the latency, and so is worth reporting."""
        if self.config.request_rate:  # It is the requested rate.
            return False
        return bool(self.config.data) or self.config.instances > 1 or self.shape.batch_size > 1

    @property
    def interval(self) -> tuple[float, float] | None:
        return (self.ci_low_ms, self.ci_high_ms) if self.ci_low_ms and self.ci_high_ms else None

    @property
    def device_memory_mb(self) -> float | None:
        return self.peak_gpu_memory_mb if self.config.device == Device.CUDA else self.peak_memory_mb

    @property
    def timestamp(self) -> float:
        """The POSIX time at which the cell was measured, or 0 if it is unknown."""
        return DateTime.fromisoformat(self.datetime).timestamp() if self.datetime else 0

    @property
    def library_versions(self) -> dict[str, str]:
        return dict(pair.partition("=")[::2] for pair in self.versions.split())

    def get_percentile(self, percent: int) -> float | None:
        """Return the latency percentile `percent`, or None if there are too few calls to estimate it."""
        return self[f"latency_{percent}_percentile"] if supports_percentile(self.test_times or 0, percent) else None

    def get_misleading_columns(self) -> list[str]:
        """Return those of UPSTREAM_FIGURES that have a value from an invalid measurement, or from too few samples."""
        is_valid = self.status.is_usable and not is_contended(self.contention)
        sample_count = self.test_times or 0
        unsupported = (name for name, p in PERCENTILE_COLUMNS.items() if not supports_percentile(sample_count, p))
        return [name for name in (unsupported if is_valid else UPSTREAM_FIGURES) if getattr(self, name) is not None]

    def normalize_status(self) -> "Row":
        """Return the row under the current rules.

        Release 0.2.0 stored a contended cell as `ok`, and earlier releases stored misleading figures.
        """
        changes: dict[str, Any] = dict.fromkeys(self.get_misleading_columns())
        if self.status is Status.OK and is_contended(self.contention):
            changes |= {"status": Status.DISTURBED, "reason": DISTURBED_REASON}
        return replace(self, **changes) if changes else self


ROW_COLUMNS = get_columns(Row)
RATE_COLUMNS = get_columns(Rates).keys()
SHAPE_COLUMNS = {
    "batch_size": Column("batch_size", int, "0 under `-b 0`"),
    "sequence_length": Column("sequence_length", int, "Blank for a vision model, and for `--data` without `-s`"),
}
BUILT_IN_COLUMNS = CONFIG_COLUMNS | SHAPE_COLUMNS | ROW_COLUMNS
CELL_COLUMNS = (*CONFIG_COLUMNS, *SHAPE_COLUMNS)
"""The columns that identify a cell within one run. They are never missing."""


def is_contended(contention: float | None) -> bool:
    """Return whether `contention` shows that other programs slowed a cell or a round, which invalidates its latency."""
    return (contention or 0) > CONTENTION_THRESHOLD


def describe_sample_requirement(name: str) -> str:
    """Return how to get a value in the percentile column `name`."""
    sample_count = get_required_sample_count(PERCENTILE_COLUMNS[name])
    return f"{name} needs at least {sample_count} timed calls: measure with -t {sample_count}"


def get_column_values(column_group: type, row: Row) -> dict[str, Any]:
    """Return the values in `row` of the columns that `column_group`, a base class of Row, declares."""
    return {column_field.name: getattr(row, column_field.name) for column_field in fields(column_group)}
