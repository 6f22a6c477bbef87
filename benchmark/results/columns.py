"""The registry of all result columns, and their order in each CSV."""

from benchmark.core.columns import Column, Metric
from benchmark.core.errors import UsageError, format_suggestion
from benchmark.core.plugins import load_plugins
from benchmark.results.row import BUILT_IN_COLUMNS

# fmt: off
UPSTREAM_COLUMNS = (
    "engine", "version", "providers", "device", "precision", "optimizer", "io_binding", "model_name", "inputs",
    "threads", "batch_size", "sequence_length", "custom_layer_num", "datetime", "test_times", "QPS",
    "average_latency_ms", "latency_variance", "latency_90_percentile", "latency_95_percentile", "latency_99_percentile",
)
FUSION_OPERATORS = (
    "EmbedLayerNormalization", "Attention", "MultiHeadAttention", "Gelu", "FastGelu", "BiasGelu", "GemmFastGelu",
    "LayerNormalization", "SimplifiedLayerNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization",
    "RotaryEmbedding", "QOrderedAttention", "QOrderedGelu", "QOrderedLayerNormalization", "QOrderedMatMul",
)
FUSION_COLUMNS = (
    "model_filename", "datetime", "transformers", "torch", *FUSION_OPERATORS, "model_name", "precision",
    "attention_expected", "attention_fused", "nodes_before", "nodes_after", "size_mb", "optimizer", "inputs", "run_id",
)
SUMMARY_KEY_COLUMNS = (
    "model_name", "inputs", "custom_layer_num", "engine", "version", "providers", "device", "precision", "optimizer",
    "io_binding", "threads",
)
FIXED_HEADER = (
    *UPSTREAM_COLUMNS, "status", "reason", "median_latency_ms", "ci_low_ms", "ci_high_ms", "stdev_ms", "min_latency_ms",
    "max_latency_ms", "rounds", "round_medians_ms", "noisy", "reused_worker", "probe_ms", "contention",
    "relative_error", "max_abs_diff", "mean_abs_diff", "cosine", "top1_agreement", "load_s", "prepare_s",
    "first_call_ms", "peak_memory_mb", "peak_gpu_memory_mb", "provider_share", "cuda_graph_used", "size_mb", "note",
    "model_class", "random_weights", "revision", "component", "model_source", "device_id", "provider",
    "provider_options", "recipe", "switches", "cuda_graph", "tf32", "fast_math", "compile_mode", "triton_url",
    "tolerance", "emulated", "modality", "attention_expected", "attention_fused", "fused_operators", "checkpoint",
    "artifact", "versions", "cpu", "gpu", "host", "run_id",
)
"""The detail CSV's header in 0.2.0. Scripts may rely on its positions."""
APPENDED_COLUMNS = (
    "exact_match", "reference_exact_match", "prompt", "tags",
    "request_rate", "max_batch_tokens", "achieved_rate", "queue_ms", "preprocess_ms", "model_ms", "postprocess_ms",
    "speculative_tokens", "tokens_per_step",
)
"""The last built-in columns of the detail CSV. Append a new column here, so that the others keep their positions."""
# fmt: on
NONE_TEXT = "none"
NEVER_BLANK_COLUMNS = ("provider", "recipe", "switches", "compile_mode", "batching", "environment", "variant")
"""A CSV has `NONE_TEXT` where these do not apply, because pandas' `groupby` drops a row whose key is blank."""


def get_detail_columns() -> dict[str, Column]:
    names = (*FIXED_HEADER, *(name for name in BUILT_IN_COLUMNS if name not in APPENDED_COLUMNS), *APPENDED_COLUMNS)
    return {name: BUILT_IN_COLUMNS[name] for name in names} | load_plugin_metrics()


def load_plugin_metrics() -> dict[str, Metric]:
    """Return the metrics of plug-ins by name. Raise UsageError if one has the name of a built-in column."""
    plugin_metrics = {metric.name: metric for metric in load_plugins("metrics", Metric).values()}
    if conflicts := sorted(plugin_metrics.keys() & BUILT_IN_COLUMNS.keys()):
        raise UsageError(f"a plug-in declares the column {conflicts[0]}, which is taken: rename it, or uninstall it")
    return plugin_metrics


def get_metrics() -> dict[str, Metric]:
    return {name: column for name, column in get_detail_columns().items() if isinstance(column, Metric)}


def get_ranking_metric(name: str, flag: str) -> Metric:
    """Return the metric `name`, ignoring case. Raise UsageError, naming `flag`, unless it has `better` set."""
    rankable_metrics = {metric.name.lower(): metric for metric in get_metrics().values() if metric.better}
    if (match := rankable_metrics.get(str(name).lower())) is None:
        raise UsageError(
            f"{flag} takes a metric in which lower or higher is better, not {name}"
            f"{format_suggestion(str(name), rankable_metrics)}"
        )
    return match
