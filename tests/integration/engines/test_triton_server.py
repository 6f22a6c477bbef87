"""`-e triton` against a real tritonserver on loopback, which tests/install_triton.sh installs.

That server has only the Python backend, so a short Python model replaces the onnxruntime backend. The server still
parses the generated config.pbtxt and validates each request against it.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time

import pytest

from tests.support.paths import ROOT

TRITON_VENV = ROOT / ".venv-triton"
SERVER_DIRECTORY = TRITON_VENV / "tritonserver"
STARTUP_TIMEOUT_SECONDS = 120
PYTHON_MODEL_SOURCE = """
from pathlib import Path

import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        self.session = onnxruntime.InferenceSession(Path(__file__).parent / "model.onnx" / "model.onnx")

    def execute(self, requests):
        return [self.handle_request(request) for request in requests]

    def handle_request(self, request):
        names = list(request.requested_output_names())
        values = self.session.run(names, {tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
        return triton.InferenceResponse([triton.Tensor(*pair) for pair in zip(names, values)])
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SERVER_DIRECTORY.exists(), reason="needs tests/install_triton.sh"),
]


@contextlib.contextmanager
def serve_repository(repository):
    """Run tritonserver on `repository`, and yield its URL."""
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        port = probe_socket.getsockname()[1]
    command = [SERVER_DIRECTORY / "bin" / "tritonserver"]
    command += [f"--model-repository={repository}", f"--backend-directory={SERVER_DIRECTORY / 'backends'}"]
    command += ["--http-address=127.0.0.1", f"--http-port={port}"]
    command += [f"--allow-{service}=false" for service in ("grpc", "metrics", "sagemaker", "vertex-ai")]
    environment = os.environ | {"PATH": f"{TRITON_VENV / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    log_path = repository.with_name("tritonserver.log")
    with log_path.open("w") as log_file:
        server = subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file, start_new_session=True)
    try:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while "Started HTTPService" not in log_path.read_text():
            assert server.poll() is None, log_path.read_text()
            assert time.monotonic() < deadline, log_path.read_text()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()  # SIGTERM first, so that the server frees its shared memory.
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(30)
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def test_served_model_is_ok_and_replaced_weights_are_mismatch(run_benchmark, get_tiny_model, working_directory):
    options = {"engines": ["triton"], "input_counts": [2]}
    model_directory = get_tiny_model("bert")
    for repository, checkpoint in (("served", model_directory), ("reseeded", get_tiny_model("bert", seed=1))):
        frame = run_benchmark([checkpoint], batch_sizes=[0], triton_repository=repository, **options)
        assert set(frame.status) == {"ok"}
    [served_model] = (working_directory / "served").iterdir()
    [reseeded_model] = (working_directory / "reseeded").iterdir()
    config_path = served_model / "config.pbtxt"
    config_path.write_text(config_path.read_text().replace('backend: "onnxruntime"', 'backend: "python"'))
    (served_model / "1" / "model.py").write_text(PYTHON_MODEL_SOURCE)

    with serve_repository(working_directory / "served") as url:
        frame = run_benchmark([model_directory], triton_url=url, batch_sizes=[1, 3], **options)
        missing_model_frame = run_benchmark([model_directory], triton_url=url, num_threads=[2], **options)
    assert list(frame.status) == ["ok", "ok"], list(frame.reason)
    assert set(frame.providers) == {"triton:python"}
    assert not frame.note.str.contains("not confirmed").any()
    assert frame.peak_memory_mb.isna().all()
    assert list(missing_model_frame.status) == ["failed"]
    assert "has no model" in missing_model_frame.reason.item()

    shutil.copytree(reseeded_model / "1", served_model / "1", dirs_exist_ok=True)
    with serve_repository(working_directory / "served") as url:
        frame = run_benchmark([model_directory], triton_url=url, **options)
    assert list(frame.status) == ["mismatch"], list(frame.reason)
