"""`--request_rate`, with real engines. test_dataset.py has the run on ONNX Runtime that is not marked slow."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import benchmark
from tests.support import fake_cuda
from tests.support.datasets import (
    copy_with_processor,
    copy_with_tokenizer,
    make_texts,
    write_images,
    write_sounds,
    write_table,
)
from tests.support.generative_models import save_generative_model
from tests.support.paths import ROOT
from tests.support.speech_models import save_whisper

pytestmark = pytest.mark.slow

HELD_RATE, OVERLOADED_RATE = 2, 1e6


@pytest.fixture(scope="module")
def classifier(get_tiny_model, tmp_path_factory):
    checkpoint = get_tiny_model("bert", "AutoModelForSequenceClassification", initializer_range=0.3)
    return copy_with_tokenizer(checkpoint, tmp_path_factory.mktemp("classifier") / "model")


@pytest.fixture
def data_path(working_directory):
    return str(write_table(working_directory / "d.csv", text=make_texts(12, max_words=12)))


@pytest.fixture
def run_under_load(run_benchmark, data_path):
    def run_with_defaults(model, **options):
        defaults = {"data": data_path, "sequence_lengths": None, "batch_sizes": 3, "test_times": 4}
        return run_benchmark(model, **defaults | {"request_rate": [HELD_RATE, OVERLOADED_RATE]} | options)

    return run_with_defaults


def assert_low_rate_is_held(frame):
    expected_statuses = ["ok" if rate == HELD_RATE else "overloaded" for rate in frame.request_rate]
    assert list(frame.status) == expected_statuses, list(frame.reason)
    assert (frame.achieved_rate > 0).all()
    assert frame.relative_error.notna().all()


@pytest.mark.parametrize(
    ("engine", "instances"),
    [("openvino", 2), ("torch", 2), ("torchscript", 1), ("torch2", 2), ("tensorflow", 2), ("tensorflow_xla", 1)],
)
def test_engine_serves_requests(run_under_load, classifier, engine, instances):
    frame = run_under_load(classifier, engines=engine, instances=instances, sequence_lengths=8)
    assert_low_rate_is_held(frame)
    assert set(frame.agreement) == {1}


def test_quantized_and_packed_graphs_serve_requests(run_under_load, classifier):
    options = {"precision": "int8", "int8_recipe": ["per_token", "per_tensor"], "tolerance": 0.6}
    assert_low_rate_is_held(run_under_load(classifier, **options))
    assert_low_rate_is_held(run_under_load(classifier, batching="packed", max_batch_tokens=[0, 20]))


@pytest.mark.parametrize("engine", ["onnxruntime", "tensorrt"])
def test_gpu_engine_serves_requests_on_fake_cuda(run_benchmark, classifier, data_path, onnx_dir, engine):
    run_benchmark(classifier, engines=engine, use_gpu=True, batch_sizes=0, data=data_path, sequence_lengths=None)
    python_path = os.pathsep.join([str(ROOT / "tests/support/fake_tensorrt"), str(ROOT), os.environ["PYTHONPATH"]])
    flags = f"-g -e {engine} -n 1 --instances 2 -b 3 -t 4 --request_rate {HELD_RATE} {OVERLOADED_RATE} --output_dir gpu"
    flags += " --tolerance 1000" if engine == "onnxruntime" else ""  # The fake CUDA runs no kernel.
    command = [sys.executable, "-m", "benchmark", "-m", classifier, "--data", data_path, "--onnx_dir", onnx_dir]
    environment = fake_cuda.get_environment() | {"PYTHONPATH": python_path, "FAKE_TENSORRT_LOG": "tensorrt.log"}
    subprocess.run([*command, *flags.split()], env=environment, check=True)
    assert_low_rate_is_held(benchmark.load("gpu"))


def test_triton_client_serves_requests_from_several_instances(run_under_load, classifier):
    import onnxruntime

    session = onnxruntime.InferenceSession(run_under_load(classifier, request_rate=OVERLOADED_RATE).artifact[0])
    inputs = [{"name": tensor.name, "datatype": "INT64"} for tensor in session.get_inputs()]
    metadata = {"name": "mock", "version": "1", "platform": "p", "inputs": inputs, "outputs": [{"name": "logits"}]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_json(metadata)

        def do_POST(self):
            header_size = int(self.headers["Inference-Header-Content-Length"])
            feed = {
                tensor["name"]: np.frombuffer(
                    self.rfile.read(tensor["parameters"]["binary_data_size"]), np.int64
                ).reshape(tensor["shape"])
                for tensor in json.loads(self.rfile.read(header_size))["inputs"]
            }
            [logits] = session.run(["logits"], feed)
            output = {"name": "logits", "datatype": "FP32", "shape": logits.shape, "data": logits.ravel().tolist()}
            self.send_json({"outputs": [output]})

        def send_json(self, value):
            body = json.dumps(value).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            frame = run_under_load(
                classifier, engines="triton", triton_url=f"127.0.0.1:{server.server_port}", instances=2
            )
        finally:
            server.shutdown()
    assert_low_rate_is_held(frame)
    assert frame.peak_memory_mb.isna().all()


def test_compiling_plugin_stays_on_its_thread_and_gets_no_new_shape(run_under_load, classifier, install_fake_engine):
    engine = install_fake_engine("ThreadBoundEngine", compiles=True)
    assert_low_rate_is_held(run_under_load(classifier, engines=engine, instances=2))


def test_cell_fails_when_engine_takes_only_single_rows(run_under_load, classifier, install_fake_engine):
    frame = run_under_load(classifier, engines=install_fake_engine("SingleRowEngine"))
    assert list(frame.status) == ["failed", "failed"]
    assert "takes one row" in frame.reason[0]


def test_resume_completes_rates_and_keeps_overloaded_cells(run_under_load, classifier):
    run_under_load(classifier, rounds=2, record="r.jsonl")
    lines = Path("r.jsonl").read_text().splitlines(keepends=True)
    last_round_index = max(index for index, line in enumerate(lines) if json.loads(line)["type"] == "round")
    Path("r.jsonl").write_text("".join(lines[:last_round_index]))
    frame = benchmark.run(resume="r.jsonl")
    assert_low_rate_is_held(frame)
    assert frame.rounds[0] == 2


@pytest.mark.parametrize(
    ("architecture", "engine"),
    [("llama", "onnxruntime"), ("llama", "torch"), ("llama", "tensorflow"), ("bart", "tensorflow_xla")],
)
def test_generator_serves_requests(run_under_load, working_directory, architecture, engine):
    model_directory = save_generative_model(architecture, working_directory / "model")
    frame = run_under_load(str(model_directory), engines=engine, generate=4, sequence_lengths=16)
    assert_low_rate_is_held(frame)


@pytest.mark.parametrize("architecture", ["llama", "bart"])
def test_compiling_generator_serves_padded_batches(
    run_under_load, working_directory, install_fake_engine, architecture
):
    model_directory = save_generative_model(architecture, working_directory / "model")
    engine = install_fake_engine("OnnxRuntime", compiles=True)
    assert_low_rate_is_held(run_under_load(str(model_directory), engines=engine, generate=4, sequence_lengths=24))


def test_speech_generator_serves_recordings(run_under_load, working_directory):
    write_sounds(working_directory / "audio", 4)
    frame = run_under_load(str(save_whisper(working_directory / "model")), engines="torch", generate=4, data="audio")
    assert_low_rate_is_held(frame)


def test_image_classifier_serves_files(run_under_load, get_tiny_model, working_directory):
    checkpoint = get_tiny_model("vit", "AutoModelForImageClassification", id2label={0: "bad", 1: "good"})
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    model_directory = copy_with_processor(checkpoint, working_directory / "vit", **settings)
    write_images(working_directory / "photos", ["bad", "good"] * 2)
    assert_low_rate_is_held(run_under_load(model_directory, engines=["torch", "torchscript"], data="photos"))


def test_audio_classifier_serves_files(run_under_load, get_tiny_model, working_directory):
    checkpoint = get_tiny_model("wav2vec2", "AutoModelForAudioClassification")
    settings = {"feature_extractor_type": "Wav2Vec2FeatureExtractor"}
    model_directory = copy_with_processor(checkpoint, working_directory / "model", **settings)
    write_sounds(working_directory / "audio", 4)
    assert_low_rate_is_held(run_under_load(model_directory, engines="torch", data="audio"))


@pytest.mark.parametrize("head", ["", "ForTokenClassification", "ForMaskedLM"])
def test_task_responses_match_reference(run_under_load, get_tiny_model, working_directory, head):
    model_directory = copy_with_tokenizer(get_tiny_model("bert", f"AutoModel{head}"), working_directory / "model")
    assert_low_rate_is_held(run_under_load(model_directory, engines="torch", precision=["fp32", "int8"]))
