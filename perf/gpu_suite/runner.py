"""Runs the steps of one part in subprocesses, under one deadline, and keeps the part's log."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from pathlib import Path

import pandas as pd
import psutil

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 470
BENCHMARK = ("-m", "benchmark")


class PartRunner:
    """Writes `NAME.log`, and works in the directory `NAME`. All parts share the checkpoints and the artifact cache."""

    def __init__(self, name: str, output_directory: Path, is_rehearsal: bool, timeout_seconds: float) -> None:
        self.name = name
        self.output_directory = output_directory
        self.working_directory = output_directory / name
        self.is_rehearsal = is_rehearsal
        self.timeout_seconds = timeout_seconds
        self.failure_count = 0
        self.start_time = time.monotonic()
        shutil.rmtree(self.working_directory, ignore_errors=True)
        self.working_directory.mkdir(parents=True)
        self.log_path = output_directory / f"{name}.log"
        self.log_path.write_text("")

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def device_flag(self) -> str:
        return "" if self.is_rehearsal else "-g"

    @property
    def half_precision(self) -> str:
        """On a CPU, upstream refuses fp16 and PyTorch emulates it slowly, so a rehearsal uses fp32."""
        return "fp32" if self.is_rehearsal else "fp16"

    @property
    def artifact_directory(self) -> Path:
        return self.output_directory / "onnx_models"

    @property
    def common_flags(self) -> str:
        return f"{self.device_flag} --onnx_dir {shlex.quote(str(self.artifact_directory))}"

    def log(self, message: str, echo: bool = True) -> None:
        with self.log_path.open("a") as stream:
            print(message, file=stream)
        if echo:
            print(f"[{self.name}] {message}", flush=True)

    def report_check(self, description: str, passed: bool) -> None:
        self.failure_count += not passed
        self.log(f"{'pass' if passed else 'FAIL'}  {description}")

    def run_python(self, step: str, arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
        """Run Python with `arguments`, and log its output. At the deadline, kill it and all of its descendants."""
        python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        stdout_path, stderr_path = (self.working_directory / f"{step}.{name}" for name in ("stdout", "stderr"))
        start_seconds = self.elapsed_seconds
        with stdout_path.open("w") as stdout, stderr_path.open("w") as stderr:
            process = psutil.Popen(
                [sys.executable, *arguments],
                cwd=self.working_directory,
                env=os.environ | {"PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1", "COLUMNS": "200"},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
            try:
                process.wait(max(0, self.timeout_seconds - self.elapsed_seconds))
            except psutil.TimeoutExpired:
                self.report_check(f"{step} ends within the part's timeout of {self.timeout_seconds:g} s", False)
            finally:
                _kill_process_tree(process)
        result = subprocess.CompletedProcess(
            arguments, process.wait(), stdout_path.read_text(), stderr_path.read_text()
        )
        duration = self.elapsed_seconds - start_seconds
        header = f"\n$ python {shlex.join(arguments)}\n# {step}: exit code {result.returncode} after {duration:.1f} s"
        self.log("\n".join([header, result.stderr, result.stdout]), echo=False)
        return result

    def run_tool(self, step: str, tool: Sequence[str], flags: str) -> pd.DataFrame:
        """Run this project's benchmark or upstream's, and return its detail CSV, or an empty frame."""
        detail_path = self.working_directory / f"{step}.csv"
        self.run_python(step, [*tool, *shlex.split(flags), "-d", detail_path.name])
        return pd.read_csv(detail_path) if detail_path.exists() else pd.DataFrame()

    def run_benchmark(self, step: str, flags: str, row_count: int, unsupported: Collection[str] = ()) -> pd.DataFrame:
        """Check for `row_count` rows, all `ok` except in the `unsupported` precisions. Return the `ok` rows."""
        rows = self.run_tool(step, BENCHMARK, f"{flags} {self.common_flags}")
        if rows.empty:
            self.report_check(f"{step}: expected {row_count} rows, got none", False)
            return rows
        expected_status = rows.precision.isin(unsupported).map({True: "unsupported", False: "ok"})
        unexpected_rows = rows[rows.status != expected_status]
        passed = len(rows) == row_count and unexpected_rows.empty
        self.report_check(f"{step}: {rows.status.value_counts().to_dict()} of {row_count} expected rows", passed)
        for row in unexpected_rows.itertuples():
            cell = f"{row.engine} {row.precision} -i {row.inputs} {row.batch_size}x{row.sequence_length}"
            self.log(f"      {cell} is {row.status}: {row.reason}")
        return rows[rows.status == "ok"]


def _kill_process_tree(process: psutil.Popen) -> None:
    if process.poll() is None:
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
