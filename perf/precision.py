"""Compare the fastest result per error limit with upstream's: `python -m perf.precision DIRECTORY [MODEL...]`.

Upstream's command builds its fp32 and int8 graphs. One run interleaves them with this project's, at 1x128 and 4x128.
A model that upstream does not list is compared with this project's fp32.
"""

import sys
import time
from pathlib import Path

from onnxruntime.transformers.huggingface_models import MODELS

from benchmark.analysis.rows import get_config_label, group_rows
from benchmark.core.events import Activity
from benchmark.execution.runner import execute_run
from benchmark.grid.options import build_sweep
from benchmark.results.ratios import compute_latency_ratio
from benchmark.results.row import Row
from perf.common import UPSTREAM, print_verdict, run_benchmark

TUNING_MODELS = ("bert-base-cased", "roberta-base", "distilbert-base-uncased")
QUANTIZATION_SENSITIVE_MODELS = ("albert-base-v2", "facebook/bart-large-mnli")
ORT, OPENVINO = "onnxruntime", "openvino"
TARGETS = (
    ("within 0.05", 0.05, (ORT, OPENVINO), 3.3),
    ("within 0.02", 0.02, (ORT, OPENVINO), 2.5),
    ("within 0.01", 0.01, (ORT, OPENVINO), 2.2),
    ("within 0.02 on ONNX Runtime", 0.02, (ORT,), 1.7),
    ("fp32 on ONNX Runtime", 1e-4, (ORT,), 1.07),
)
"""Label, maximum relative error, engines and minimum speedup."""


def build_upstream_graphs(name: str, directory: Path) -> list[str]:
    graphs = []
    for precision in ("fp32", "int8"):
        pattern = f"onnx_models/{name.replace('-', '_')}_1_{precision}_cpu.onnx"
        if not any(directory.glob(pattern)):
            run_benchmark(UPSTREAM, f"-m {name} -p {precision} -b 0", directory)
        graphs.append(str(next(directory.glob(pattern))))
    return graphs


def measure_rows(sweep_options: list[dict], directory: Path) -> list[Row]:
    shared_options = {
        "batch_sizes": [1, 4],
        "sequence_lengths": [128],
        "output_dir": directory,
        "onnx_dir": directory / "onnx_models",
    }
    search_start = 0.0

    def time_search(event: object) -> None:
        nonlocal search_start
        if search_start and isinstance(event, Activity):
            seconds, search_start = time.monotonic() - search_start, 0
            print(f"      the search took {seconds:.0f} s", flush=True)
        if isinstance(event, Activity) and "_mix_" in event.message:
            search_start = time.monotonic()

    rows = execute_run([build_sweep(shared_options | options) for options in sweep_options], time_search).rows
    for row in rows:
        summary = f"{row.median_latency_ms or 0:.1f} ms, error {row.relative_error or 0:.2g}, {row.size_mb or 0:.0f} MB"
        name = f"upstream's {row.config.precision}" if row.config.reference else get_config_label(row)
        print(f"      {row.shape} {name}: {row.status}, {summary} {row.mix}", flush=True)
    return [row for row in rows if row.median_latency_ms]


def check_speedup(
    label: str, candidates: list[Row], baselines: list[Row], max_error: float, min_speedup: float
) -> None:
    """Print whether the fastest candidate within `max_error` beats the fastest such baseline by `min_speedup`."""
    candidate, baseline = (
        min((row for row in rows if row.relative_error <= max_error), key=lambda row: row.latency, default=None)
        for rows in (candidates, baselines)
    )
    if candidate is None or baseline is None:
        print_verdict(label, "no result is within the error limit", False)
        return
    speedup = compute_latency_ratio(baseline, candidate).value
    summary = f"{speedup:.2f}x (at least {min_speedup}) by {get_config_label(candidate)}"
    print_verdict(label, f"{summary}, error {candidate.relative_error:.2g}", speedup >= min_speedup)


def compare_with_upstream(name: str, directory: Path) -> None:
    one_input = {"models": [name], "input_counts": [1]}
    sweep_options = [
        one_input | {"engines": [ORT], "precision": ["fp32", "int8", "mixed"]},
        one_input | {"engines": [OPENVINO], "precision": ["bf16", "int8", "mixed"]},
        one_input | {"models": build_upstream_graphs(name, directory / "upstream"), "reference": name, "tolerance": 10},
    ]
    for rows in group_rows(measure_rows(sweep_options, directory), ["batch_size"]).values():
        baselines = [row for row in rows if row.config.reference]
        for label, max_error, engines, min_speedup in TARGETS:
            candidates = [row for row in rows if row not in baselines and row.config.engine in engines]
            check_speedup(f"{name} {rows[0].shape} {label}", candidates, baselines, max_error, min_speedup)


def compare_with_fp32(name: str, directory: Path) -> None:
    options = {"models": [name], "precision": ["fp32", "mixed"], "target_error": [0.05]}
    for rows in group_rows(measure_rows([options], directory), ["batch_size"]).values():
        fp32_rows, mixed_rows = (
            [row for row in rows if row.config.precision == precision] for precision in options["precision"]
        )
        check_speedup(f"{name} {rows[0].shape} within 0.05, over fp32", mixed_rows, fp32_rows, 0.05, 1.5)


if __name__ == "__main__":
    for model in sys.argv[2:] or (*TUNING_MODELS, *QUANTIZATION_SENSITIVE_MODELS):
        compare_model = (
            compare_with_upstream
            if model in MODELS and model not in QUANTIZATION_SENSITIVE_MODELS
            else compare_with_fp32
        )
        compare_model(model, Path(sys.argv[1]).resolve())
