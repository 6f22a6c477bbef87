"""`-e triton` against a mock server on loopback. test_triton_server.py uses the real server."""

import base64
import json
import re
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

pytest.importorskip("tritonclient.http")

import benchmark
from benchmark.core.config import Config
from benchmark.engines.base import Job
from benchmark.engines.triton import runtime
from benchmark.engines.triton.repository import get_served_model_name
from benchmark.execution.workers.cell_runner import CellRunner
from exporters.cache.store import Artifact
from exporters.data import examples
from exporters.spec import ModelError

CONFIG = Config("some/model", "triton", threads=2)
MODEL_PATH = f"/v2/models/{get_served_model_name(CONFIG)}"
NO_RESPONSE = object()
"""A response that makes the mock server block until teardown."""


@pytest.fixture
def server():
    """A mock that responds to each path with its entry in `server.responses`, and records `server.credentials`."""
    shutdown_event = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path, _, query = self.path.partition("?")
            authorization = self.headers.get("Authorization")
            mock_server.credentials.append((authorization, query))
            response = mock_server.responses.get(path, {"error": f"no {self.path} for {authorization}"})
            if response is NO_RESPONSE:
                shutdown_event.wait()
                return
            body = response if isinstance(response, bytes) else json.dumps(response).encode()
            self.send_response(400 if b'"error"' in body else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = handle_request

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock_server:
        mock_server.url = f"http://127.0.0.1:{mock_server.server_port}"
        mock_server.credentials = []
        mock_server.responses = {
            "/v2": {"name": "triton", "version": "2.0"},
            f"{MODEL_PATH}/ready": {},
            MODEL_PATH: {"platform": "p", "inputs": [{"name": "x", "datatype": "INT32"}], "outputs": [{"name": "y"}]},
            f"{MODEL_PATH}/config": {"backend": "onnxruntime"},
            f"{MODEL_PATH}/infer": {"outputs": [{"name": "y", "datatype": "FP32", "shape": [2], "data": [1, 2]}]},
        }
        threading.Thread(target=mock_server.serve_forever, args=(0.01,)).start()
        yield mock_server
        shutdown_event.set()
        mock_server.shutdown()


@pytest.fixture
def closed_address():
    """A loopback address that is bound, so that no other process can use it, but not listening."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


def run_engine(url, config=CONFIG):
    """Send one inference request to `url`, and return the engine."""
    engine = runtime.Triton(Job(replace(config, triton_url=url), None, None, ("y",), (), None))
    engine.bind({"x": np.ones((1, 4), np.int64)})
    engine.run()
    return engine


def make_thread_config(thread_count):
    return {"parameters": {"intra_op_thread_count": {"string_value": str(thread_count)}}}


def test_note_lists_columns_that_server_did_not_confirm(server):
    engine = run_engine(server.url)
    assert engine.outputs()[0].tolist() == [1, 2]
    assert engine.facts()["providers"] == "triton:onnxruntime"
    assert "not confirmed by the server: device, threads" in engine.facts()["note"]
    server.responses[f"{MODEL_PATH}/config"] |= make_thread_config(2) | {"instance_group": [{"kind": "KIND_CPU"}]}
    assert "not confirmed" not in run_engine(server.url).facts()["note"]


def test_client_resource_usage_is_not_reported_for_server(server, tmp_path):
    expected_output = examples.ExpectedOutput((2,), 1, [0, 1], np.array([[1], [2]]))
    examples.save_examples(tmp_path, [examples.Example({"x": np.ones((1, 4), np.int64)}, {"y": expected_output})])
    runner = CellRunner(run_engine(server.url).job)
    runner.begin_cell(Artifact(tmp_path, {"vocabulary": []}))
    runner.run_burst(range(1))
    result = runner.finish_cell(0, True)
    assert result.mismatch == ""
    assert result.contention is None
    assert result.observed["first_call_ms"] > 0
    assert not result.get_reported_values().keys() & {"load_s", "peak_memory_mb", "peak_gpu_memory_mb"}


def test_model_name_in_url_overrides_config(server):
    assert run_engine(server.url + MODEL_PATH, Config("other", "triton")).model_name == get_served_model_name(CONFIG)


@pytest.mark.parametrize(
    ("path", "response", "message"),
    [
        ("/v2", NO_RESPONSE, "timed out after 0.5 s"),
        (f"{MODEL_PATH}/infer", NO_RESPONSE, "timed out after 0.5 s"),
        ("/v2", b"<html>Welcome</html>", "does not use Triton's protocol"),
        (f"{MODEL_PATH}/ready", {"error": "no"}, "has no model model_fp32_cpu_n2_.* --triton_repository"),
        (MODEL_PATH, {"inputs": [], "outputs": [{"name": "boxes"}]}, "a different model: its outputs are boxes, not y"),
        (
            MODEL_PATH,
            {"inputs": [{"name": "z", "datatype": "FP32"}], "outputs": [{"name": "y"}]},
            "its inputs are z, not x",
        ),
        (f"{MODEL_PATH}/infer", {"error": "unexpected shape"}, "responded with .*unexpected shape"),
        (f"{MODEL_PATH}/config", {"instance_group": [{"kind": "KIND_GPU"}]}, "served on cuda: add -g"),
        (f"{MODEL_PATH}/config", make_thread_config(8), "pass -n 8"),
        (f"{MODEL_PATH}/config", {"response_cache": {"enable": True}}, "response_cache"),
    ],
)
def test_timeout_or_unexpected_response_raises_model_error(server, monkeypatch, path, response, message):
    if response is NO_RESPONSE:
        monkeypatch.setattr(runtime, "METADATA_TIMEOUT_SECONDS" if path == "/v2" else "INFERENCE_TIMEOUT_SECONDS", 0.5)
    server.responses[path] = response
    with pytest.raises(ModelError, match=message):
        run_engine(server.url)


def test_unreachable_server_fails_only_triton_row(run_benchmark, get_tiny_model, closed_address):
    frame = run_benchmark([get_tiny_model("bert")], engines=["triton", "onnxruntime"], triton_url=closed_address)
    frame = frame.set_index("engine")
    assert frame.status.to_dict() == {"triton": "failed", "onnxruntime": "ok"}
    assert f"cannot reach {closed_address}" in frame.reason["triton"]


def test_every_request_includes_basic_auth_and_query(server):
    run_engine(server.url.replace("//", "//name:p%40ss@") + "?token=abc")
    assert server.credentials == [("Basic " + base64.b64encode(b"name:p@ss").decode(), "token=abc")] * 5


def test_url_secrets_reach_server_but_no_output(
    server, run_command, working_directory, get_tiny_model, onnx_dir, monkeypatch
):
    del server.responses["/v2"]  # The mock's error response quotes the request.
    url = server.url.replace("//", "//name:SECRET@") + "?token=SECRET2"
    auth_token = base64.b64encode(b"name:SECRET").decode()
    grid_flags = ["-e", "triton", "onnxruntime", "-s", 8, "-t", 2, "-n", 1, "--onnx_dir", onnx_dir]
    output_flags = ["--record", "run.jsonl", "--format", "json"]
    command_results = [run_command("-m", get_tiny_model("bert"), *grid_flags, "--triton_url", url, *output_flags)]
    assert server.credentials == [(f"Basic {auth_token}", "token=SECRET2")]
    assert benchmark.load("run.jsonl").triton_url[0] == server.url.replace("//", "//***@") + "?***"

    record_path = working_directory / "run.jsonl"
    first_line = record_path.read_bytes().splitlines(keepends=True)[0]
    for flags, secrets, expected_exit_code in (([], "", 2), (["--triton_url", url], "", 1), ([], f"other\n{url}", 1)):
        record_path.write_bytes(first_line)
        monkeypatch.setenv("BENCHMARK_SECRETS", secrets)
        command_results.append(run_command("--resume", "run.jsonl", *flags))
        assert command_results[-1][0] == expected_exit_code
    assert server.credentials == [(f"Basic {auth_token}", "token=SECRET2")] * 3

    command_results.append(run_command("report", "run.jsonl", "--html", "page.html"))
    command_results.append(run_command("doctor", "-e", "triton", "--triton_url", url))
    all_output = repr([command_results, [path.read_bytes() for path in working_directory.rglob("*") if path.is_file()]])
    assert re.findall(f".{{0,80}}(?:(?<!BENCHMARK_)SECRET|{auth_token}).{{0,40}}", all_output) == []


def test_doctor_reports_server_version_or_connection_error(run_command, server, closed_address):
    assert "available    triton 2.0" in run_command("doctor", "-e", "triton", "--triton_url", server.url)[1]
    assert "unavailable  cannot reach" in run_command("doctor", "-e", "triton", "--triton_url", closed_address)[1]


@pytest.mark.parametrize("url_template", [None, "grpc://{}", "http://user:se/cret@{}", "{}x", "http://"])
def test_missing_or_malformed_url_exits_2(run_command, working_directory, closed_address, url_template):
    flags = ["--triton_url", url_template.format(closed_address)] if url_template else []
    exit_code, _, stderr = run_command("-m", working_directory / "no-model", "-e", "triton", *flags)
    assert exit_code == 2
    assert "--triton_url" in stderr
