"""Compare `--data` with plain scripts: `python -m perf.dataset_workload DIRECTORY FILE [flips] [loop] [scale]`.

FILE is the development set of SST-2, with the columns sentence and label.
"""

import contextlib
import runpy
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import benchmark
from benchmark.execution.build.artifacts import ArtifactResolver
from benchmark.execution.scheduling.interleaving import ActiveCell, ControlWorker, run_interleaved
from benchmark.execution.workers.cell_runner import CellRunner
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.expand import expand_tasks
from benchmark.grid.options import build_sweep
from perf.common import BENCHMARK, run_benchmark

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GRID_FLAGS = f"-m {MODEL} -e onnxruntime torch -p fp32 int8 -b 16"


def compare_flipped_rows(directory: Path, data_path: Path) -> None:
    """Compare the score and int8's flipped rows with transformers and a plain session, at batch size 1."""
    import onnxruntime
    import torch
    import transformers

    result = run_benchmark(BENCHMARK, f"{GRID_FLAGS} --data {data_path}", directory)
    row = result.rows.query("engine == 'onnxruntime' and precision == 'int8'").iloc[0]
    rows = pd.read_csv(data_path, sep="\t", quoting=3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    session = onnxruntime.InferenceSession(row.artifact, providers=["CPUExecutionProvider"])
    fp32_labels, int8_labels = [], []
    for text in rows.sentence:
        inputs = {name: tokenizer(text, return_tensors="pt")[name] for name in ("input_ids", "attention_mask")}
        with torch.no_grad():
            fp32_labels.append(int(model(**inputs).logits.argmax()))
        int8_labels.append(
            int(session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})[0].argmax())
        )
    correct_count = (rows.label == fp32_labels).sum()
    flipped_rows = np.flatnonzero(np.not_equal(fp32_labels, int8_labels)) + 1
    print(f"fp32 correct rows: benchmark {row.reference_score * len(rows):.0f}, script {correct_count}")
    print(f"flipped rows: benchmark {row.flipped_rows}, script {flipped_rows}")


def compare_throughput(directory: Path, data_path: Path) -> None:
    """Compare `items_per_s` with a loop over the bundle, which also tokenizes. They are interleaved against drift."""
    texts = pd.read_csv(data_path, sep="\t", quoting=3).sentence.tolist()
    run_benchmark(BENCHMARK, f"-m {MODEL} -p int8 -b 16 --rounds 1 --data {data_path}", directory)
    benchmark.recommend(directory / "detail.csv", bundle=directory / "bundle")
    predictor = runpy.run_path(str(directory / "bundle/predict.py"))["Predictor"]()
    options = {"models": MODEL, "precision": "int8", "batch_sizes": [1, 16], "data": data_path}
    [task] = expand_tasks([build_sweep(options | {"onnx_dir": directory / "onnx_models"})])
    with WorkerManager() as workers, contextlib.closing(ArtifactResolver(workers, lambda _: None)) as artifacts:
        task = artifacts.resolve_defaults(task)
        model = artifacts.get_model_spec(task)
        prepared = artifacts.prepare_task(
            task, model, {shape: artifacts.get_reference(task, model, shape) for shape in task.shapes}
        )
        artifacts.close()
        control = ControlWorker(workers, task.sweep.timing.timeout, print)
        for shape, reference in prepared.references.items():
            predictor.settings["batch_size"], ratios = shape.batch_size, []
            for _ in range(10):
                with workers.open_worker(prepared.entry.preload, task.sweep.timing.timeout) as worker:
                    worker.create_object(CellRunner, prepared.job)
                    worker.call_method(CellRunner.begin_cell, reference, shape)
                    [measured_round] = run_interleaved(
                        [ActiveCell(prepared, worker, shape, 1)], control, shape
                    ).values()
                start = time.perf_counter()
                predictor(texts)
                ratios.append(measured_round.observed["items_per_s"] * (time.perf_counter() - start) / len(texts))
            print(f"batch {shape}: reported over loop {statistics.median(ratios):.3f}, from {np.round(ratios, 2)}")


def measure_scaling(directory: Path, data_path: Path) -> None:
    """Measure time and peak memory with a warm artifact cache, at 1x and 10x the rows of `data_path`."""
    rows = pd.read_csv(data_path, sep="\t", quoting=3)
    repeated_rows = pd.concat([rows.assign(sentence=rows.sentence + f" {index}") for index in range(10)])
    repeated_rows.to_csv(directory / "repeated.csv", index=False)
    for data in (data_path, "repeated.csv"):
        flags = f"--data {data} --data_rows 10000"
        run_benchmark(BENCHMARK, f"-m {MODEL} -p int8 -b 16 -t 1 {flags}", directory)  # Builds the reference.
        result = run_benchmark(BENCHMARK, f"{GRID_FLAGS} {flags}", directory, track_memory=True)
        row_count, statuses = result.rows.data_rows[0], set(result.rows.status)
        print(f"{row_count} rows: {result.seconds:.0f} s, {result.peak_mb:,.0f} MB, {statuses}")


PARTS = {"flips": compare_flipped_rows, "loop": compare_throughput, "scale": measure_scaling}

if __name__ == "__main__":
    for name in sys.argv[3:] or PARTS:
        PARTS[name](Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
