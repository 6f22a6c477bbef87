"""sentence-transformers as a service. This module runs in the peer's environment."""

import csv
import itertools
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import sentence_transformers as library
import torch

from perf.serving.datasets import Row, ServedModel

BACKEND_FILES = {
    "torch": "",
    "onnx": "onnx/model.onnx",
    "onnx_optimized": "onnx/model_O3.onnx",
    "onnx_int8": "onnx/model_int8.onnx",
    "openvino": "openvino/openvino_model.xml",
    "openvino_int8": "openvino/openvino_model_qint8_quantized.xml",
}


def export_backends(model: ServedModel, directory: Path, calibration_texts: Sequence[str]) -> None:
    """Write each file of `BACKEND_FILES` with the library's own export functions."""
    from optimum.intel import OVQuantizationConfig

    model_class = _get_model_class(model)
    model_class(model.checkpoint).save_pretrained(str(directory))
    onnx_model = model_class(str(directory), backend="onnx")
    onnx_model.save_pretrained(str(directory))
    library.export_optimized_onnx_model(onnx_model, "O3", str(directory))
    instruction_set = "avx512_vnni" if "avx512_vnni" in Path("/proc/cpuinfo").read_text() else "avx2"
    library.export_dynamic_quantized_onnx_model(onnx_model, instruction_set, str(directory), file_suffix="int8")

    calibration_directory = directory / "calibration"
    calibration_directory.mkdir(exist_ok=True)
    with (calibration_directory / "train.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([["text"], *([text] for text in calibration_texts)])
    openvino_model = model_class(str(directory), backend="openvino")
    openvino_model.save_pretrained(str(directory))
    quantization = OVQuantizationConfig(num_samples=len(calibration_texts))
    library.export_static_quantized_openvino_model(
        openvino_model, quantization, str(directory), str(calibration_directory), "default", "train", "text"
    )


class PeerService:
    """`instances` copies of one back end. For `submit`, an idle copy takes up to `batch_size` queued rows."""

    def __init__(
        self, model: ServedModel, directory: Path, backend: str, threads: int, instances: int, batch_size: int
    ) -> None:
        torch.set_num_threads(threads if backend == "torch" else 1)
        self.model, self.batch_size = model, batch_size
        self.instances = [_load_instance(model, directory, backend, threads, index) for index in range(instances)]
        self.requests: queue.SimpleQueue[tuple[Row, Future] | None] = queue.SimpleQueue()
        for instance in self.instances:
            threading.Thread(target=self._serve_requests, args=(instance,), daemon=True).start()

    def predict(self, rows: Sequence[Row]) -> np.ndarray:
        """Give each instance an equal share of `rows`, which the library sorts by length."""
        step = len(self.instances)
        with ThreadPoolExecutor(step) as pool:
            shares = list(pool.map(self._run_batch, self.instances, (rows[start::step] for start in range(step))))
        return np.stack([shares[index % step][index // step] for index in range(len(rows))])

    def submit(self, row: Row) -> Future:
        future: Future = Future()
        self.requests.put((row, future))
        return future

    def close(self) -> None:
        for _ in self.instances:
            self.requests.put(None)

    def _run_batch(self, instance: Any, rows: Sequence[Row]) -> np.ndarray:
        run = instance.predict if self.model.is_reranker else instance.encode
        return run(list(rows), batch_size=self.batch_size, show_progress_bar=False)

    def _serve_requests(self, instance: Any) -> None:
        while request := self.requests.get():
            rows, futures = zip(request, *itertools.islice(iter(self._poll_request, None), self.batch_size - 1))
            for future, result in zip(futures, self._run_batch(instance, rows)):
                future.set_result(result)

    def _poll_request(self) -> tuple[Row, Future] | None:
        try:
            return self.requests.get_nowait()
        except queue.Empty:
            return None


def _get_model_class(model: ServedModel) -> Any:
    return library.CrossEncoder if model.is_reranker else library.SentenceTransformer


@cache
def _load_instance(model: ServedModel, directory: Path, backend: str, threads: int, index: int) -> Any:
    """`index` is only a part of the cache key."""
    engine, options = backend.partition("_")[0], {}
    if engine == "onnx":
        session_options = onnxruntime.SessionOptions()
        session_options.intra_op_num_threads = threads
        options = {"file_name": BACKEND_FILES[backend], "session_options": session_options}
    elif engine == "openvino":
        config = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        options = {"file_name": BACKEND_FILES[backend], "ov_config": config}
    return _get_model_class(model)(str(directory), backend=engine, device="cpu", model_kwargs=options)
