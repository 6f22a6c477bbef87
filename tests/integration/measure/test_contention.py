"""Detection, retry and reporting of cells that other processes slowed."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import benchmark
from benchmark.analysis.limits import Limits
from benchmark.analysis.rows import load_rows
from benchmark.execution import runner
from benchmark.execution.scheduling import scheduler
from benchmark.execution.workers.manager import WorkerManager
from benchmark.measure.contention import CpuCounters
from benchmark.report import plots
from benchmark.report.page import rendering
from tests.support.factories import make_row, save_rows


@pytest.fixture(autouse=True)
def _disable_retry_delay(monkeypatch):
    monkeypatch.setattr(scheduler, "RETRY_DELAY_SECONDS", 0)


@pytest.fixture
def contended_engine(install_fake_engine, onnx_dir):
    for counter_path in Path(onnx_dir).glob("timings_*"):
        counter_path.unlink()
    return install_fake_engine("FakeContentionEngine")


@pytest.mark.skipif(CpuCounters.read_current() is None, reason="needs the kernel's scheduler statistics")
def test_cell_is_disturbed_when_busy_loop_shares_its_core(
    run_benchmark, get_tiny_model, install_fake_engine, monkeypatch
):
    run_benchmark(get_tiny_model("bert"), output_dir="warmup")
    engine = install_fake_engine("RealContentionEngine")
    original_affinity = os.sched_getaffinity(0)
    monkeypatch.setattr(runner, "WorkerManager", WorkerManager)
    os.sched_setaffinity(0, [min(original_affinity)])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            frame = run_benchmark(get_tiny_model("bert"), engines=engine, test_times=None)
            assert frame.status.tolist() == ["disturbed"]
        finally:
            busy_process.kill()
            os.sched_setaffinity(0, original_affinity)


def test_disturbed_round_is_retried_up_to_limit(
    run_command, get_tiny_model, onnx_dir, working_directory, contended_engine
):
    flags = ["-e", contended_engine, "-s", 2, 3, 4, "-t", 6, "--rounds", 2, "--onnx_dir", onnx_dir]
    _, stdout, _ = run_command("-m", get_tiny_model("bert"), *flags, "--format", "phoronix")
    frame = benchmark.load(next(working_directory.glob("csv/*detail*")))
    assert frame[["status", "rounds", "test_times", "contention"]].values.tolist() == [
        ["mismatch", 2, 6, 0.5],
        ["ok", 2, 6, 0.01],
        ["disturbed", 1, 3, 0.5],
    ]
    assert [(Path(onnx_dir) / f"timings_{length}").stat().st_size for length in (2, 3, 4)] == [2, 5, 4]
    assert (frame.median_latency_ms > 0).all()
    summary = pd.read_csv(next(working_directory.glob("csv/*summary*")))
    assert summary.filter(like="b1_").columns.tolist() == ["b1_s3"]
    assert [line.split()[-1] for line in stdout.splitlines() if line.startswith("cell")] == ["1x3"]


@pytest.mark.parametrize("stored_status", ["ok", "disturbed"])
def test_contended_cell_is_excluded_from_plots_rankings_and_recommendations(tmp_path, stored_status):
    contended_row = make_row("onnxruntime", 1.234, status=stored_status, contention=0.4, reason="")
    frame = benchmark.load(save_rows([make_row(), make_row("torch2", 5), contended_row], tmp_path / "d.csv"))
    [recommendation] = benchmark.recommend(frame).itertuples()
    assert recommendation.config == ""  # The contended cell may be the fastest, so no Config is recommended.
    assert "measure again" in recommendation.reason
    assert [bar.get_width() for bar in plots.speedup(frame).axes[0].patches] == [1, 2]
    html = rendering.render_page(load_rows(frame), Limits())
    assert '"1.234"' not in html
    assert '"disturbed"' in html
    assert frame.status.tolist() == ["ok", "ok", stored_status]
