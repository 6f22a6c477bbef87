"""The options of `tune` and their defaults. `--help` imports this module, so it must not import NumPy."""

DEFAULT_BUDGET = 300.0
# fmt: off
SEARCH_AXES = (
    "engines", "precision", "target_error", "num_threads", "instances", "batch_sizes", "batching", "max_batch_tokens",
    "speculative_tokens",
)
"""Options that restrict the search space."""
SHARED_OPTIONS = (
    "models", "reference", "model_class", "revision", "trust_remote_code", "cache_dir", "data", "text_column",
    "label_column", "data_rows", "calibration_data", "use_gpu", "device_id", "sequence_lengths", "generate",
    "test_times", "rounds", "timeout", "output_dir", "verbose", "onnx_dir", "cache_limit_gb", "prompt",
)
"""Options passed unchanged to every run of the search."""
# fmt: on
DEFAULT_SEQUENCE_LENGTH = 128
DEFAULT_DRAFT_LENGTH = 15
