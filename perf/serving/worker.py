"""A process that holds one service, and its client. The peer's worker runs under another environment's Python."""

import os
import pickle
import runpy
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from perf.serving.datasets import Row, ServedModel
from perf.serving.load_generator import LoadResult, run_server_scenario

ROOT = Path(__file__).resolve().parents[2]


class BundleService:
    def __init__(self, directory: Path) -> None:
        self.predictor = runpy.run_path(str(directory / "predict.py"))["Predictor"]()

    def predict(self, rows: Sequence[Row]) -> np.ndarray:
        return np.array([result.get("embedding", result.get("score")) for result in self.predictor(rows)])

    def submit(self, row: Row) -> Future:
        return self.predictor.submit(row)

    def close(self) -> None:
        self.predictor.close()


class ServiceHost:
    """The methods that `ServiceClient.call` invokes."""

    service: Any = None

    def export_peer(self, model: ServedModel, directory: Path, calibration_texts: Sequence[str]) -> None:
        from perf.serving.peer import export_backends

        export_backends(model, directory, calibration_texts)

    def open_peer(self, *arguments: Any) -> None:
        from perf.serving.peer import PeerService

        self._replace_service(PeerService(*arguments))

    def open_bundle(self, directory: Path) -> None:
        self._replace_service(BundleService(directory))

    def predict_rows(self, rows: Sequence[Row]) -> list[Any]:
        return self.service.predict(rows).tolist()

    def measure_throughput(self, rows: Sequence[Row]) -> float:
        """Return the rows per second, from texts to an array of results."""
        start = time.perf_counter()
        self.service.predict(rows)
        return len(rows) / (time.perf_counter() - start)

    def run_load(self, rows: Sequence[Row], rate: float, query_count: int, limit_ms: float, seed: int) -> LoadResult:
        for future in [self.service.submit(row) for row in rows[:8]]:
            future.result()
        return run_server_scenario(self.service.submit, rows, rate, query_count, limit_ms, seed)

    def _replace_service(self, service: Any) -> None:
        if self.service:
            self.service.close()
        self.service = service


class ServiceClient:
    def __init__(self, python: Path | str, log_path: Path) -> None:
        command = [str(python), "-m", "perf.serving.worker"]
        with log_path.open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        self.log_path = log_path

    def call(self, method_name: str, *arguments: Any) -> Any:
        pickle.dump((method_name, arguments), self.process.stdin)
        self.process.stdin.flush()
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            raise RuntimeError(f"{method_name} failed: see {self.log_path}") from None

    def close(self) -> None:
        self.process.communicate()


def serve_calls() -> None:
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The libraries print.
    host = ServiceHost()
    while sys.stdin.buffer.peek():
        method_name, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(host, method_name)(*arguments), responses)
        responses.flush()


if __name__ == "__main__":
    serve_calls()
