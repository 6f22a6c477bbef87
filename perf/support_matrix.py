"""Run every tiny architecture on every local engine, and rewrite a table in docs/models.md.

`python -m perf.support_matrix DIRECTORY [--generate] [ARCHITECTURE...]`. Rows of other architectures are preserved.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd

import benchmark
from benchmark.measure.host import count_usable_cores
from perf.common import BENCHMARK, run_benchmark
from tests.support import tiny_models

IS_GENERATION = "--generate" in sys.argv
ENGINES = ["onnxruntime", "torch", "torchscript", "torch2", "tensorflow", "tensorflow_xla"]
ARCHITECTURES, TABLE_NAME = list(tiny_models.ARCHITECTURES), "support table"
if IS_GENERATION:
    ENGINES.remove("torchscript")
    ARCHITECTURES, TABLE_NAME = list(tiny_models.GENERATORS), "generation table"
UNMASKED_ARCHITECTURES = {"detr", "dinov2", "resnet", "swin", "trocr", "vit", "vit-gpt2", "wav2vec2", "whisper"}
DOCS_PATH = Path(__file__).parents[1] / "docs" / "models.md"
START_MARKER, END_MARKER = f"<!-- {TABLE_NAME} -->\n", f"<!-- end of {TABLE_NAME} -->"


def build_flags(name: str) -> str:
    input_count = 1 if name in UNMASKED_ARCHITECTURES else 2
    length = 50 if name in tiny_models.LENGTH_DEPENDENT_MODELS else 7
    model_class = tiny_models.HEADS.get(name, "AutoModel")
    grid = f"--model_class {model_class} -i {input_count} -b 3 -s {length} -t 1 -n 1"
    if IS_GENERATION:
        grid = "-b 3 -s 14 --generate 6 -t 1 -n 1"
    return f"-e {' '.join(ENGINES)} {grid} --output_dir ../csv --onnx_dir ../cache"


def run_architectures(directory: Path, names: list[str]) -> None:
    """Run one benchmark process per core, because the latencies are not used."""
    core_count = count_usable_cores()

    def run_shard(index: int) -> None:
        # Runs with overlapping CPU affinity would be serialized by the core locks.
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(os.getpid()))[index]])
        groups: dict[str, list[str]] = {}
        for name in names[index::core_count]:
            groups.setdefault(build_flags(name), []).append(f"../{name}")
        for shared_flags, group in groups.items():
            run_benchmark(BENCHMARK, f"-m {' '.join(group)} {shared_flags}", directory / f"run{index}")

    for name in names:
        tiny_models.save_model(name, directory / name, tiny_models.GENERATORS[name] if IS_GENERATION else "AutoModel")
    with ThreadPoolExecutor(core_count) as pool:
        list(pool.map(run_shard, range(core_count)))


def format_table(rows: pd.DataFrame, previous_table: str) -> str:
    """Return the Markdown table. Architectures missing from `rows` keep their entries from `previous_table`."""
    lines = [line.strip("| ").split(" | ") for line in previous_table.splitlines() if line.startswith("|")]
    results = {line[0]: line[1:] for line in lines}
    failure_lines = {line.partition(":")[0]: line for line in previous_table.splitlines() if line.startswith("- ")}

    rows = rows.assign(name=[Path(name).name for name in rows.model_name]).sort_values("datetime")
    rows["status"] = rows.status.replace("disturbed", "ok")  # Its outputs matched, and the table has no latencies.
    cells = rows.drop_duplicates(["name", "engine"], keep="last").set_index(["name", "engine"])
    for name in set(rows.name):
        graph = cells.loc[name, "onnxruntime"]
        fused = f"{graph.attention_fused} of {graph.attention_expected}"
        results[name] = [*(cells.status[name, engine] for engine in ENGINES), fused]
    for (name, engine), row in cells.iterrows():
        cell = f"- {name} on {engine}"
        failure_lines[cell] = "" if row.status == "ok" else f"{cell}: {row.reason}"

    body = [[name, *results[name]] for name in ARCHITECTURES if name in results]
    ok_counts = [sum(line[column] == "ok" for line in body) for column in range(1, len(ENGINES) + 1)]
    totals = [f"**ok, of {len(body)}**", *(f"**{count}**" for count in ok_counts), ""]
    lines = [["architecture", *ENGINES, "attentions fused"], ["---"] * (len(ENGINES) + 2), *body, totals]
    reasons = "".join(f"{line}\n" for line in failure_lines.values() if line)
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + (f"\n{reasons}" if reasons else "")


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]).resolve()
    run_architectures(output_directory, [name for name in sys.argv[2:] if name != "--generate"] or ARCHITECTURES)
    prefix, _, remainder = DOCS_PATH.read_text().partition(START_MARKER)
    previous_table, _, suffix = remainder.partition(END_MARKER)
    DOCS_PATH.write_text(
        prefix
        + START_MARKER
        + format_table(benchmark.load(output_directory / "csv"), previous_table)
        + END_MARKER
        + suffix
    )
