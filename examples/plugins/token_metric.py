"""A metric that is derived from each timed row."""

from benchmark.core.columns import Better, Metric


def compute_tokens_per_ms(row):
    return row.shape.batch_size * row.shape.sequence_length / row.median_latency_ms


metric = Metric(
    "tokens_per_ms", float, "Input tokens per millisecond", "1/ms", Better.HIGHER, derive=compute_tokens_per_ms
)
