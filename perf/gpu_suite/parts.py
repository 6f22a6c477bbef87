"""The parts of the GPU suite. Each is a function of a `PartRunner`, and runs within that runner's timeout."""

import csv
import json
import random
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pandas as pd
import psutil

from perf.common import UPSTREAM
from perf.gpu_suite import checkpoints, decoder_parts
from perf.gpu_suite.checkpoints import Checkpoint, prepare_checkpoint
from perf.gpu_suite.runner import BENCHMARK, ROOT, PartRunner

MIN_SPEEDUP_BY_BATCH_SIZE = {1: 3.0, 32: 1.2}
MAX_TEST_PROCESSES = 12
DATA_ROW_COUNT, REHEARSAL_ROW_COUNT = 400, 100
SCORE_TOLERANCE = 0.02
"""The largest difference between a bundle's class probability and transformers' in fp32."""


def run_gpu_tests(runner: PartRunner) -> None:
    process_count = min(MAX_TEST_PROCESSES, len(psutil.Process().cpu_affinity()))
    arguments = f"--slow -m gpu -n {process_count} -q -rfEs --tb=short -p no:cacheprovider".split()
    result = runner.run_python("pytest", ["-m", "pytest", str(ROOT / "tests/gpu"), *arguments])
    summary = re.findall(r"^\d+ \w+.* in [\d.]+s", result.stdout, re.MULTILINE) or ["no summary"]
    has_run = runner.is_rehearsal or "passed" in summary[-1]
    runner.report_check(f"pytest: {summary[-1]}", result.returncode == 0 and has_run)


def run_headline_command(runner: PartRunner) -> None:
    """Run the README's GPU command, then time a grid in the order ours, upstream, upstream, ours."""
    flags = _format_headline_flags(runner)
    upstream_flags = f"{flags} {runner.device_flag}"
    with ThreadPoolExecutor() as pool:  # Builds are not timed.
        pool.submit(runner.run_tool, "build", BENCHMARK, f"{flags} {runner.common_flags} -i 1 3 -b 0")
        pool.submit(runner.run_tool, "build_upstream", UPSTREAM, f"{upstream_flags} -i 1 3 -b 0")

    rows = runner.run_benchmark("headline", flags, 7)
    if not runner.is_rehearsal and not rows.empty:
        runner.report_check("every row replays a CUDA graph", rows.cuda_graph_used.all())

    grid = f"-i 1 3 -b 1 32 -s 128 -t {_get_call_count(runner)}"
    our_runs = [runner.run_benchmark("grid_1", f"{flags} {grid}", 4)]
    upstream_runs = [
        runner.run_tool(f"grid_upstream_{index}", UPSTREAM, f"{upstream_flags} {grid}") for index in (1, 2)
    ]
    our_runs.append(runner.run_benchmark("grid_2", f"{flags} {grid}", 4))
    our_means, upstream_means = _average_latencies(our_runs), _average_latencies(upstream_runs)
    for (input_count, batch_size), upstream_ms in upstream_means.items():
        our_ms, target = our_means[input_count, batch_size], MIN_SPEEDUP_BY_BATCH_SIZE[batch_size]
        speedup = upstream_ms / our_ms
        description = f"-i {input_count} at {batch_size}x128: {our_ms:.3f} ms, upstream {upstream_ms:.3f} ms"
        runner.report_check(
            f"{description}, {speedup:.2f}x (target {target}x)", runner.is_rehearsal or speedup >= target
        )


def compare_torch2(runner: PartRunner) -> None:
    grid = f"-e onnxruntime torch torch2 -i 1 3 -b 1 32 -s 128 -t {_get_call_count(runner)} --rounds 1"
    rows = runner.run_benchmark("grid", f"{_format_headline_flags(runner)} {grid}", 12)
    _log_columns(runner, rows, "inputs", "batch_size", "median_latency_ms", "relative_error")


def compare_cuda_events(runner: PartRunner) -> None:
    if runner.is_rehearsal:
        runner.log("skipped: CUDA events need a GPU")
        return
    model_name = prepare_checkpoint(runner, checkpoints.BERT)
    for engine in ("onnxruntime", "torch"):
        arguments = ["-m", "perf.cuda_events", str(runner.artifact_directory), "-m", model_name, "-e", engine]
        result = runner.run_python(engine, arguments)
        runner.report_check(f"{engine} was timed with CUDA events\n{result.stdout.strip()}", result.returncode == 0)


def check_precisions(runner: PartRunner) -> None:
    model_name = prepare_checkpoint(runner, checkpoints.BERT)
    grid = f"-m {model_name} -i 3 -b 1 8 -s 128 -t {_get_call_count(runner)} --rounds 1"
    unsupported = ["bf16"] if runner.is_rehearsal else ["int8", "mixed"]
    rows = runner.run_benchmark("onnxruntime", f"{grid} -p fp32 fp16 bf16 int8 int4 mixed", 12, unsupported)
    _log_columns(runner, rows, "batch_size", "median_latency_ms", "relative_error", "attention_kernel")
    rows = runner.run_benchmark("pytorch", f"{grid} -e torch torchscript -p fp32 fp16 bf16", 12)
    _log_columns(runner, rows, "batch_size", "median_latency_ms", "relative_error")


def check_generation(runner: PartRunner, checkpoint: Checkpoint) -> None:
    model_name = prepare_checkpoint(runner, checkpoint)
    grid = f"-m {model_name} -b 2 -s 32 --generate 16 -t 3 --rounds 1"
    unsupported = ["bf16"] if runner.is_rehearsal else []
    frames = [
        runner.run_benchmark("onnxruntime", f"{grid} -p fp32 fp16 bf16 int4", 4, unsupported),
        runner.run_benchmark("torch", f"{grid} -e torch -p fp32 fp16 bf16", 3),
        runner.run_benchmark("torch2", f"{grid} -e torch2 -p fp16", 1),
    ]
    _log_columns(runner, pd.concat(frames), "ttft_ms", "token_ms", "relative_error", "kl_divergence")


def check_generation_bundle(runner: PartRunner) -> None:
    """Check that an fp32 bundle generates the text that transformers generates."""
    import transformers

    model_name, prompt, token_count = prepare_checkpoint(runner, checkpoints.DECODER), "The capital of France is", 8
    runner.run_benchmark("run", f"-m {model_name} -s 32 --generate 16 -t 3 --rounds 1", 1)
    result = runner.run_python("recommend", [*BENCHMARK, "recommend", "csv", "--bundle", "bundle"])
    runner.report_check("recommend writes a bundle", result.returncode == 0)
    flags = ["--json", "--raw", "--max_new_tokens", str(token_count)]
    result = runner.run_python("predict", ["bundle/predict.py", *flags, prompt])

    model_directory = runner.working_directory / model_name
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype="float32")
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=token_count, do_sample=False)[0, inputs.input_ids.shape[1] :]
    actual, expected = json.loads(result.stdout)["text"], tokenizer.decode(tokens, skip_special_tokens=True)
    runner.report_check(f"the bundle generates {actual!r}, and transformers {expected!r}", actual == expected)


def check_data_and_instances(runner: PartRunner) -> None:
    model_name = prepare_checkpoint(runner, checkpoints.CLASSIFIER)
    _write_texts(runner)
    grid = f"-m {model_name} -e onnxruntime torch -p {runner.half_precision} -b 16 --rounds 1"
    rows = runner.run_benchmark("data", f"{grid} --data rows.csv --batching sorted arrival", 4)
    _log_columns(runner, rows, "batching", "items_per_s", "relative_error")
    rows = runner.run_benchmark("instances", f"{grid} -s 128 -n 1 --instances 1 2", 4)
    _log_columns(runner, rows, "instances", "median_latency_ms", "items_per_s")


def compare_packed_batches(runner: PartRunner) -> None:
    model_name = prepare_checkpoint(runner, checkpoints.CLASSIFIER)
    _write_texts(runner)
    grid = f"-m {model_name} -e onnxruntime -p {runner.half_precision} -b 1 16 64 --rounds 1"
    rows = runner.run_benchmark("packed", f"{grid} --data rows.csv --batching sorted arrival packed", 9)
    _log_columns(runner, rows, "batching", "batch_size", "items_per_s", "relative_error", "attention_kernel")


def check_tuned_bundle(runner: PartRunner) -> None:
    """Run `tune`, and compare its bundle's predictions with those of transformers' pipeline."""
    import transformers

    model_name = prepare_checkpoint(runner, checkpoints.CLASSIFIER)
    texts = _write_texts(runner)[:20]
    flags = f"-m {model_name} --data rows.csv --budget 120 --bundle bundle {runner.device_flag}"
    result = runner.run_python(
        "tune", [*BENCHMARK, "tune", *flags.split(), "--onnx_dir", str(runner.artifact_directory)]
    )
    runner.report_check(f"tune writes a bundle\n{result.stdout.strip()}", result.returncode == 0)

    result = runner.run_python("predict", ["bundle/predict.py", "--json", *texts])
    predictions = [json.loads(line) for line in result.stdout.splitlines()]
    model_directory = str(runner.working_directory / model_name)
    pipeline = transformers.pipeline("text-classification", model_directory, device="cpu", top_k=None)
    max_difference = max(
        abs(prediction["probability"] - {entry["label"]: entry["score"] for entry in expected}[prediction["label"]])
        for prediction, expected in zip(predictions, pipeline(texts), strict=True)
    )
    description = f"the bundle's scores are within {max_difference:.2g} of transformers' on {len(texts)} texts"
    runner.report_check(description, max_difference <= SCORE_TOLERANCE)


def _format_headline_flags(runner: PartRunner) -> str:
    return f"-o by_script -p {runner.half_precision} -m {prepare_checkpoint(runner, checkpoints.BERT)}"


def _get_call_count(runner: PartRunner) -> int:
    return 4 if runner.is_rehearsal else 600


def _average_latencies(runs: list[pd.DataFrame]) -> pd.Series:
    """Return the mean latency for each input count and batch size. Upstream reports no median."""
    return pd.concat(runs).groupby(["inputs", "batch_size"]).average_latency_ms.mean()


def _log_columns(runner: PartRunner, rows: pd.DataFrame, *columns: str) -> None:
    if not rows.empty:
        table = rows[["engine", "precision", *columns, "cuda_graph_used"]]
        runner.log("\n" + table.to_string(index=False, float_format="{:.4g}".format))


def _write_texts(runner: PartRunner) -> list[str]:
    """Write seeded texts of varied length to rows.csv, and return them."""
    row_count, max_words = (REHEARSAL_ROW_COUNT, 6) if runner.is_rehearsal else (DATA_ROW_COUNT, 30)
    words = (ROOT / "exporters/data/text/check.txt").read_text().split()
    generator = random.Random(0)
    texts = [" ".join(generator.choices(words, k=generator.randint(3, max_words))) for _ in range(row_count)]
    with (runner.working_directory / "rows.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([["text"], *([text] for text in texts)])
    return texts


PARTS: dict[str, Callable[[PartRunner], None]] = {
    "tests": run_gpu_tests,
    "headline": run_headline_command,
    "torch2": compare_torch2,
    "cuda_events": compare_cuda_events,
    "precisions": check_precisions,
    "generate_decoder": partial(check_generation, checkpoint=checkpoints.DECODER),
    "generate_t5": partial(check_generation, checkpoint=checkpoints.T5),
    "generate_whisper": partial(check_generation, checkpoint=checkpoints.WHISPER),
    "generate_bundle": check_generation_bundle,
    "data": check_data_and_instances,
    "packed": compare_packed_batches,
    "tune": check_tuned_bundle,
    "llama_1b": decoder_parts.compare_genai,
    "speculation": decoder_parts.compare_speculation,
    "llama_8b": decoder_parts.check_8b_model,
}
LONG_TIMEOUTS_SECONDS = {"llama_1b": 1200, "llama_8b": 3600}
"""The default timeouts of the parts that need more than `TIMEOUT_SECONDS`."""
