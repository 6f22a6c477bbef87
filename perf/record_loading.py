"""Measure the time and memory that `compare` and `benchmark.load` need for a year of nightly runs.

It writes a synthetic run of 500 cells with the project's writers, and copies it to make 365 nights, each a record
with its own latencies and three CSVs. Each reader runs in a new process, and its time includes its imports.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path

from benchmark.execution.recorder import Recorder
from benchmark.grid.expand import expand_tasks_by_model
from benchmark.grid.options import build_sweep
from benchmark.measure import host
from benchmark.results import table_line, tables
from benchmark.results.aggregation import build_detail_rows
from benchmark.results.columns import get_detail_columns, get_metrics
from benchmark.results.latency_series import format_bursts, parse_bursts
from benchmark.results.record import Record
from benchmark.results.row import Accuracy, Costs
from benchmark.results.run_state import Round

NIGHT_COUNT, MAX_SECONDS, MAX_MEGABYTES = 365, 10, 500
SWEEP_OPTIONS = {
    "models": [f"team/model-{index}" for index in range(5)],
    "engines": ["onnxruntime", "torch"],
    "num_threads": [1, 2],
    "batch_sizes": [1, 2, 4, 8, 16],
    "sequence_lengths": [16, 32, 64, 128, 256],
}
LATENCY_NOISE = 0.02
READERS = {
    "compare": "from benchmark import cli; assert cli.main(['compare', sys.argv[1], sys.argv[1]]) in (0, 3)",
    "load": f"import benchmark; assert len(benchmark.load(sys.argv[1])) == {NIGHT_COUNT * 500}",
}
USAGE_SOURCE = (
    "from benchmark.measure.memory import get_peak_memory_mb; print(time.process_time(), get_peak_memory_mb())"
)


def write_night() -> Record:
    sweep, rng = build_sweep(SWEEP_OPTIONS | {"output_dir": "."}), random.Random(0)
    metric_names = [*vars(Accuracy()), *vars(Costs()), "provider_share", "size_mb"]
    metric_names = [name for name in metric_names if get_detail_columns()[name].kind is float]
    with Record.create_new([sweep]) as record:
        recorder = Recorder(record.run_state, [record.append_event], print)
        recorder.record_host(host.describe_host(), host.get_versions())
        for task in (task for tasks in expand_tasks_by_model([sweep]).values() for task in tasks):
            recorder.add_cells(task.config, task.shapes, {"checkpoint": rng.randbytes(20).hex()})
            for shape in task.shapes * task.rounds:
                samples = [rng.randrange(10**7, 2 * 10**7) for _ in range(20)]
                observed = {name: rng.random() for name in metric_names}
                group = len(recorder.get_cell(task.config, shape).rounds) + 1
                result = Round(
                    samples, "", observed, group=group, bursts=[4] * 5, control="numpy", control_ns=samples[:5]
                )
                recorder.record_round(task.config, shape, result)
        recorder.add_event({"type": "end"})
        rows = build_detail_rows(record.run_state)
        record.append_table(rows)
        tables.write_tables(record.files, record.run_state, rows)
    return record


def vary_latencies(record_text: bytes, rng: random.Random) -> bytes:
    """Return the record with each latency in its table scaled by a random factor for its cell."""
    events, _, line = record_text.rstrip().rpartition(b"\n")
    columns = json.loads(line)["columns"]
    factors = [rng.lognormvariate(0, LATENCY_NOISE) for _ in columns["run_id"]]
    for name, metric in get_metrics().items():
        if metric.unit == "ms":
            columns[name] = [value and value * factor for value, factor in zip(columns[name], factors)]
    for index, factor in enumerate(factors):
        medians = columns["round_medians_ms"][index].split()
        columns["round_medians_ms"][index] = " ".join(f"{float(ms) * factor:.6g}" for ms in medians)
        bursts = parse_bursts(columns["bursts_ms"][index])
        columns["bursts_ms"][index] = format_bursts({group: [ms * factor for ms in bursts[group]] for group in bursts})
    return b"%b\n%b\n" % (events, table_line.encode_columns(columns))


def write_year(directory: Path) -> None:
    with contextlib.chdir(directory):
        files, rng = write_night().files, random.Random(0)
        for path in (files.record, *files.get_csv_paths().values()):
            text, today = path.read_text(), date.today()
            for night in range(1, NIGHT_COUNT):
                day = today - timedelta(night)
                timestamp = f"{day:%Y%m%d}-020000"
                data = text.replace(files.stamp, timestamp).replace(str(today), str(day)).encode()
                night_path = Path(path.name.replace(files.stamp, timestamp))
                night_path.write_bytes(vary_latencies(data, rng) if path == files.record else data)


def measure_reader(name: str, directory: str) -> bool:
    """Print the time and memory of the reader `name`, and return whether they meet the targets."""
    source = f"import sys, time; {READERS[name]}; {USAGE_SOURCE}"
    start_time = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", source, directory], text=True)
    seconds = time.perf_counter() - start_time
    cpu_seconds, megabytes = map(float, output.split()[-2:])
    print(f"{name}: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU time) and {megabytes:.0f} MB")
    return seconds < MAX_SECONDS and megabytes < MAX_MEGABYTES


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as directory:
        write_year(Path(directory))
        meets_target = {name: measure_reader(name, directory) for name in READERS}
    print(f"target for compare: {MAX_SECONDS} s and {MAX_MEGABYTES} MB")
    return 0 if meets_target["compare"] else 1


if __name__ == "__main__":
    sys.exit(main())
