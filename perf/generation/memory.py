"""The peak memory of generating, in the benchmark's worker and in a bundle."""

import json
import subprocess
import sys
from pathlib import Path

import benchmark
from benchmark.core.errors import UsageError
from perf.common import print_verdict
from perf.generation.case import GenerationCase, read_chats

MAX_ARTIFACT_FACTOR = 2
TINY_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
BUNDLE_PROGRAM = """
import json, runpy, sys
runpy.run_path(sys.argv[1])["Predictor"]()(json.loads(sys.argv[2]), int(sys.argv[3]))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
"""Generates, and prints the peak resident memory in KiB. It imports nothing of the project."""


def check_peak_memory(case: GenerationCase) -> None:
    """The runtime's own memory is the peak of the same process with a tiny model that has the same tokenizer."""
    tiny_directory = _save_tiny_model(case)
    for engine in case.engines:
        artifact_mb, peaks_mb = _measure_peaks(case, engine, case.model, "model")
        _, runtime_peaks_mb = _measure_peaks(case, engine, str(tiny_directory), "tiny")
        for process_name in (name for name in peaks_mb if name in runtime_peaks_mb):
            peak_mb, runtime_mb = peaks_mb[process_name], runtime_peaks_mb[process_name]
            factor = (peak_mb - runtime_mb) / artifact_mb
            summary = (
                f"{peak_mb:.0f} MB, which is {runtime_mb:.0f} MB + {factor:.2f} x {artifact_mb:.0f} MB of artifact"
            )
            label = f"{case}, {engine}, {process_name}'s peak (under {MAX_ARTIFACT_FACTOR}x)"
            print_verdict(label, summary, factor < MAX_ARTIFACT_FACTOR)


def _measure_peaks(case: GenerationCase, engine: str, model: str, name: str) -> tuple[float, dict[str, float]]:
    """Return the artifact's size, and the peak of each process, in MB."""
    output_directory = case.model_directory / "memory" / f"{name}_{engine}_{case.precision}"
    options = case.get_options(engine) | {"models": model, "output_dir": output_directory, "rounds": 1}
    rows = benchmark.run(**options)
    [row] = rows.itertuples()
    if row.status != "ok":
        raise RuntimeError(f"{model} on {engine} has the status {row.status}: {row.reason}")
    peaks_mb, bundle_directory = {"worker": row.peak_memory_mb}, output_directory / "bundle"
    try:
        benchmark.recommend(rows, max_error=1, bundle=bundle_directory, onnx_dir=options["onnx_dir"])
    except UsageError as error:
        print(f"      {model} on {engine} has no bundle: {error}", flush=True)
        return row.size_mb, peaks_mb
    chats = json.dumps(read_chats("tuning")["rewriting"][:1])
    arguments = [str(bundle_directory / "predict.py"), chats, str(case.new_token_count)]
    output = subprocess.check_output([sys.executable, "-c", BUNDLE_PROGRAM, *arguments], cwd=bundle_directory)
    return row.size_mb, peaks_mb | {"bundle": int(output) * 1024 / 1e6}


def _save_tiny_model(case: GenerationCase) -> Path:
    directory = case.model_directory / "tiny"
    if not (directory / "model.safetensors").is_file():
        import transformers

        transformers.set_seed(0)
        transformers.AutoTokenizer.from_pretrained(case.model).save_pretrained(directory)
        config = transformers.AutoConfig.from_pretrained(case.model, **TINY_CONFIG)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return directory
