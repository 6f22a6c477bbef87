"""The parts of the GPU suite on large decoders and on speculation."""

import json
import shlex
from collections import defaultdict
from pathlib import Path

import pandas as pd
import pynvml

from benchmark.measure import gpu
from perf import seeded_llama
from perf.gpu_suite import checkpoints
from perf.gpu_suite.runner import BENCHMARK, ROOT, PartRunner

MIN_SPEEDUP_OVER_GENAI = 1.2
MIN_SPECULATION_SPEEDUPS = {"rewriting": 2.0, "extraction": 2.0, "summaries": 0.97, "open_questions": 0.97}
"""By prompt group. The answers of the first two draw on the prompt's text."""
PROMPTS_PATH = ROOT / "perf/generation/prompts/held_out.jsonl"
SPECULATIVE_TOKEN_COUNT = 15


def compare_genai(runner: PartRunner) -> None:
    """Time the 1B model in the order ours, onnxruntime-genai, onnxruntime-genai, ours."""
    model_name = checkpoints.prepare_llama(runner, "llama_1b", seeded_llama.LLAMA_1B)
    prompt_length, token_count, request_count = (16, 8, 2) if runner.is_rehearsal else (128, 64, 20)
    grid = f"-m {model_name} -s {prompt_length} --generate {token_count} -t {request_count} --rounds 1"
    _rehearse_on_fake_cuda(runner, f"{grid} -p fp16")
    flags = f"{grid} -p {runner.half_precision}"
    our_runs = [runner.run_benchmark("ours_1", flags, 1)]
    if our_runs[0].empty:
        return
    references = (runner.artifact_directory / model_name).glob("*_generate_1_*/manifest.json")
    reference_directory = max(references, key=lambda path: path.stat().st_mtime).parent
    arguments = ["-m", "perf.gpu_suite.genai_timing", str(runner.output_directory), model_name]
    arguments += [str(reference_directory), "--provider", "cpu" if runner.is_rehearsal else "cuda"]
    arguments += f"--precision {runner.half_precision} --generate {token_count} --requests {request_count}".split()
    genai_runs = [runner.run_python(f"genai_{index}", arguments) for index in (1, 2)]
    our_runs.append(runner.run_benchmark("ours_2", flags, 1))

    ours = pd.concat(our_runs)[["tokens_per_s", "ttft_ms", "kl_divergence", "size_mb"]].mean()
    bandwidth = _get_memory_bandwidth(runner)
    runner.log(
        f"ours: {ours.tokens_per_s:.1f} tokens/s, first token {ours.ttft_ms:.1f} ms, KL {ours.kl_divergence:.4f}, "
        f"{ours.tokens_per_s * ours.size_mb * 1e6 / bandwidth:.0%} of the bandwidth of {bandwidth / 1e9:,.0f} GB/s"
    )
    runner.report_check("onnxruntime-genai ran", not any(run.returncode for run in genai_runs))
    results = [json.loads(line) for run in genai_runs for line in run.stdout.splitlines() if line.startswith("{")]
    if results:
        variants = pd.DataFrame(results).groupby(["name", "accuracy"]).mean()
        runner.log("\n" + variants.to_string(float_format="{:.4g}".format))
        speedup = ours.tokens_per_s / variants.tokens_per_s.max()
        description = f"decoding is {speedup:.2f}x onnxruntime-genai's best (target {MIN_SPEEDUP_OVER_GENAI}x)"
        runner.report_check(description, runner.is_rehearsal or speedup >= MIN_SPEEDUP_OVER_GENAI)


def compare_speculation(runner: PartRunner) -> None:
    """Time each group of prompts with and without drafts. Seeded weights copy no text, so they have no target."""
    model_name = checkpoints.prepare_checkpoint(runner, checkpoints.DECODER)
    has_target = checkpoints.find_pretrained(runner, checkpoints.DECODER) is not None
    grid = f"-m {model_name} -b 1 --speculative_tokens 0 {SPECULATIVE_TOKEN_COUNT}"
    grid += " --generate 8 -t 2 --rounds 1" if runner.is_rehearsal else " --generate 256 -t 60 --rounds 3"
    groups = _write_prompt_groups(runner.working_directory)
    _rehearse_on_fake_cuda(runner, f"{grid} -p fp16 --data {groups[0]}.jsonl")
    for group in groups[:1] if runner.is_rehearsal else groups:
        rows = runner.run_benchmark(group, f"{grid} -p {runner.half_precision} --data {group}.jsonl", 2)
        if len(rows) == 2:
            plain, speculative = rows.sort_values("speculative_tokens", na_position="first").itertuples()
            speedup, target = speculative.tokens_per_s / plain.tokens_per_s, MIN_SPECULATION_SPEEDUPS[group]
            description = f"{group}: {speedup:.2f}x plain decoding, at {speculative.tokens_per_step:.2f} tokens a step"
            if has_target:
                runner.report_check(f"{description} (target {target}x)", speedup >= target)
            else:
                runner.log(f"{description} (no target without the pretrained weights)")


def check_8b_model(runner: PartRunner) -> None:
    """Export, quantize, check and time the 8B model. int4 is the quantized precision that runs on CUDA."""
    model_name = checkpoints.prepare_llama(runner, "llama_8b", seeded_llama.LLAMA_8B)
    flags = f"-m {model_name} -p int4 -s 32 --generate 16 -t 3 --rounds 1"
    _rehearse_on_fake_cuda(runner, flags)
    for row in runner.run_benchmark("int4", flags, 1).itertuples():
        accuracy = f"relative error {row.relative_error:.3f}, KL {row.kl_divergence:.4f}"
        runner.log(f"{row.size_mb:,.0f} MB, {row.tokens_per_s:.1f} tokens/s, {accuracy}")


def _rehearse_on_fake_cuda(runner: PartRunner, flags: str) -> None:
    """In a rehearsal, run the GPU's command on the fake CUDA. Its kernels do nothing, so each row is a `mismatch`."""
    if runner.is_rehearsal:
        tool = ("-m", "tests.support.fake_cuda", "--log", "calls.log", "--", *BENCHMARK)
        rows = runner.run_tool(
            "fake_cuda", tool, f"{flags} -g --onnx_dir {shlex.quote(str(runner.artifact_directory))}"
        )
        calls = (runner.working_directory / "calls.log").read_text()
        has_run = not rows.empty and (rows.status == "mismatch").all() and "graphlaunch" in calls
        runner.report_check("on the fake CUDA it replays a graph, with no fault", has_run and "FAULT" not in calls)


def _get_memory_bandwidth(runner: PartRunner) -> float:
    """Return the first GPU's nominal bandwidth in bytes per second, or in a rehearsal the host's measured one."""
    if runner.is_rehearsal:
        from perf.generation.plain import measure_memory_bandwidth

        return measure_memory_bandwidth()
    handle = gpu.get_device_handles()[0]
    transfers_per_second = 2e6 * pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM)  # Double data rate.
    return transfers_per_second * pynvml.nvmlDeviceGetMemoryBusWidth(handle) / 8


def _write_prompt_groups(output_directory: Path) -> list[str]:
    """Write each group's prompts to GROUP.jsonl, and return the groups."""
    lines_by_group = defaultdict(list)
    for line in PROMPTS_PATH.read_text().splitlines(keepends=True):
        lines_by_group[json.loads(line)["id"].rpartition("-")[0]].append(line)
    for group, lines in lines_by_group.items():
        (output_directory / f"{group}.jsonl").write_text("".join(lines))
    return list(lines_by_group)
