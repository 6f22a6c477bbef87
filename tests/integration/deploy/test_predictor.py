"""A bundle's `Predictor` and command line for a forward pass. The graph is an embedding lookup, written by hand."""

import io
import json
import runpy
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from benchmark.engines import registry
from benchmark.engines.entry import call_by_name
from benchmark.engines.onnxruntime.providers import CPU
from exporters.bundle.contents import write_pipeline_files
from exporters.pipeline.settings import PipelineOptions
from tests.support.bundles import load_predictor
from tests.support.onnxruntime_jobs import make_config, make_job, save_graph
from tests.support.paths import ROOT
from tests.support.text_pipelines import EagerPipeline, create_tokenizer, make_text, save_text_model

GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
lookup (int64[batch_size, length] input_ids) => (float[batch_size, length, 2] last_hidden_state)
<float[100, 2] table = {TABLE}> {
    last_hidden_state = Gather(table, input_ids)
}
"""
TABLE = np.arange(200, dtype=np.float32).reshape(100, 2)
TWO_BUNDLES_SCRIPT = """
import json, sys
sys.modules.update(benchmark=None, exporters=None, transformers=None, torch=None)
sys.path[:0] = sys.argv[1:]
from predict import Predictor
from second.predict import Predictor as SecondPredictor

predictors = Predictor(), SecondPredictor()
print(json.dumps([predictor(["aa"])[0] for predictor in predictors]))
"""


@pytest.fixture(scope="module")
def tokenizer():
    return create_tokenizer("word_piece")


@pytest.fixture(scope="module")
def create_bundle(tmp_path_factory, tokenizer):
    """Assemble a bundle from the real pipeline, runtime module and engine settings, without a run."""

    def write_bundle(engine="onnxruntime", model_class="AutoModel", prompts=()):
        directory = tmp_path_factory.mktemp("bundle")
        bundle_directory = directory / "out"
        bundle_directory.mkdir()
        model_directory = save_text_model(directory / "model", "bert", model_class, tokenizer)
        pipeline_directory = EagerPipeline(model_directory, model_class, directory / "pipeline").directory
        options = PipelineOptions(prompts=prompts)
        contents = write_pipeline_files(bundle_directory, directory, pipeline_directory, options, ["input_ids"])
        graph_path = save_graph(GRAPH.replace("TABLE", ", ".join(map(str, TABLE.flat))), directory)
        job = make_job(make_config(CPU, threads=1), graph_path, ("last_hidden_state",))
        bundler = registry.get_entry(engine).bundler
        engine_settings = call_by_name(bundler.writer, replace(job, model=SimpleNamespace(stage="")), bundle_directory)
        shutil.copyfile(bundler.runtime, bundle_directory / "runtime.py")
        np.savez(bundle_directory / "check.npz", input_ids=np.ones((1, 2), np.int64))
        settings = {"engine": engine_settings | {"outputs": job.output_names}, "model": contents.model_settings}
        settings |= {"batch_size": 4, "instances": 2, "environment": {}, "built_for": {"cores": 1}}
        settings["batching"] = {"is_packed": False, "max_tokens": 128, "list_max_tokens": 0}
        (bundle_directory / "bundle.json").write_text(json.dumps(settings))
        return bundle_directory

    return write_bundle


@pytest.fixture(scope="module")
def embedder(create_bundle):
    return create_bundle()


@pytest.fixture(scope="module")
def prompted_embedder(create_bundle):
    return create_bundle(prompts=("ba ", "ca "))


@pytest.fixture
def embed_text(tokenizer):
    return lambda text: pytest.approx(TABLE[tokenizer(text, truncation=True).input_ids].mean(0).tolist())


@pytest.fixture
def run_predict(monkeypatch, capsys):
    """Run the command in this process, and return (exit code, stdout, stderr)."""

    def run_main(bundle_directory, *arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["predict.py", *arguments])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        main = runpy.run_path(str(bundle_directory / "predict.py"))["main"]
        capsys.readouterr()
        return main(), *capsys.readouterr()

    return run_main


def test_concurrent_calls_on_openvino_get_their_own_results(create_bundle, embed_text):
    predictor = load_predictor(create_bundle("openvino"))
    texts = [make_text(1 + seed % 7, seed) for seed in range(400)]
    with ThreadPoolExecutor(4) as executor:
        futures = [predictor.submit(text) for text in texts]
        results = list(executor.map(lambda text: predictor([text])[0], texts))
    expected = [{"embedding": embed_text(text)} for text in texts]
    assert results == expected
    assert [future.result() for future in futures] == expected
    assert predictor(texts) == expected


def test_submit_fails_only_the_future_of_a_bad_row(prompted_embedder, embed_text):
    with load_predictor(prompted_embedder) as predictor:
        futures = [predictor.submit(row, role="query") for row in (None, "aa", [{"role": "user", "content": "aa"}])]
        with pytest.raises(ValueError, match="need a bundle measured with --generate"):
            predictor.submit("aa", temperature=0.5)
    with pytest.raises(ValueError, match="the row has an unsupported value of type NoneType"):
        futures[0].result(0)
    assert futures[1].result(0) == {"embedding": embed_text("ba aa")}
    with pytest.raises(ValueError, match="the row is a chat"):
        futures[2].result(0)
    with pytest.raises(RuntimeError, match="the Predictor is closed"):
        predictor.submit("aa")


@pytest.mark.parametrize(("core_count", "expected"), [(2, 1), (8, 2), (16, 4), (64, 4)])
def test_instance_count_is_measured_one_unless_host_has_fewer_cores(
    embedder, tmp_path, monkeypatch, core_count, expected
):
    settings_path = shutil.copytree(embedder, tmp_path / "out") / "bundle.json"
    settings = json.loads(settings_path.read_text()) | {"instances": 4, "built_for": {"cores": 16}}
    settings_path.write_text(json.dumps(settings))
    monkeypatch.setattr("os.cpu_count", lambda: core_count)
    assert len(load_predictor(settings_path.parent)._sessions) == expected


@pytest.fixture
def http_client(embedder, monkeypatch):
    from fastapi.testclient import TestClient

    monkeypatch.setenv("BUNDLE_DIRECTORY", str(embedder))
    monkeypatch.setenv("MAX_QUEUE_SIZE", "1")
    with TestClient(runpy.run_path(str(ROOT / "examples/serve_http.py"))["app"]) as client:
        yield client


def test_http_example_returns_result_or_client_error(http_client, embed_text):
    assert http_client.post("/predict", json={"row": "aa ba"}).json() == {"embedding": embed_text("aa ba")}
    for body in ({"row": ["a", "b", "c"]}, {"row": 7}, {"row": "aa", "role": "other"}, {}):
        assert http_client.post("/predict", json=body).status_code == 422


def test_http_example_returns_503_while_queue_is_full(http_client):
    predictor = http_client.app.state.predictor
    entered, release = threading.Semaphore(0), threading.Event()
    for instance in predictor._sessions:
        instance.session = lambda inputs, run=instance.session: (entered.release(), release.wait(), run(inputs))[-1]
    for _ in predictor._sessions:
        predictor.submit("aa")
        entered.acquire()
    future = predictor.submit("aa")
    response = http_client.post("/predict", json={"row": "aa"})
    release.set()
    assert response.status_code == 503
    future.result()
    assert http_client.post("/predict", json={"row": "aa"}).status_code == 200


def test_graph_without_attention_mask_gets_no_padding(embedder):
    predictor = load_predictor(embedder, instances=1)
    [instance] = predictor._sessions
    run_session, batches = instance.session, []
    instance.session = lambda inputs: batches.append(inputs["input_ids"].shape) or run_session(inputs)
    predictor(["aa", "aa ab", "ba"])
    assert batches == [(2, 3), (1, 4)]


def test_command_prints_one_result_per_line_of_standard_input(embedder, run_predict, embed_text):
    exit_code, stdout, _ = run_predict(embedder, "--json", stdin="aa\n\nba\tca\n")
    assert exit_code == 0
    results = [json.loads(line) for line in stdout.splitlines()]
    assert results == [{"embedding": embed_text(text)} for text in ("aa", "", "ba\tca")]


def test_command_reports_truncation_on_standard_error(embedder, run_predict, embed_text):
    _, stdout, stderr = run_predict(embedder, "aa", make_text(100))
    assert [json.loads(line) for line in stdout.splitlines()] == [embed_text("aa"), embed_text(make_text(100))]
    assert stderr == "warning: rows[1] is longer than the model's input, and was truncated\n"


def test_question_without_context_is_an_error(create_bundle, run_predict):
    bundle_directory = create_bundle(model_class="AutoModelForQuestionAnswering")
    exit_code, stdout, stderr = run_predict(bundle_directory, "aa ab")
    assert exit_code == 1
    assert stdout == ""
    assert "rows[0] has no context" in stderr


def test_role_selects_prompt(prompted_embedder, run_predict, embed_text):
    assert load_predictor(prompted_embedder)(["aa"], role="query") == [{"embedding": embed_text("ba aa")}]
    _, stdout, _ = run_predict(prompted_embedder, "--role", "document", "aa")
    assert json.loads(stdout) == embed_text("ca aa")


@pytest.mark.parametrize(
    ("rows", "options", "error_type", "message"),
    [
        ("aa", {}, TypeError, "rows must be a list, not a str"),
        (["aa", None], {}, ValueError, r"rows\[1\] has an unsupported value of type NoneType"),
        (["aa", [{"role": "user", "content": "aa"}]], {}, ValueError, r"rows\[1\] is a chat"),
        (["aa"], {"temperature": 0.5}, ValueError, "need a bundle measured with --generate"),
        (["aa"], {"temprature": 0.5}, TypeError, "temprature"),
    ],
)
def test_invalid_call_raises_error_with_cause(embedder, rows, options, error_type, message):
    with pytest.raises(error_type, match=message):
        load_predictor(embedder)(rows, **options)


def test_no_rows_give_no_results(embedder):
    assert load_predictor(embedder)([]) == []


def test_two_bundles_run_their_own_code_in_one_process(embedder, tmp_path, embed_text):
    second_directory = shutil.copytree(embedder, tmp_path / "second")
    with (second_directory / "request_pipeline/tasks/embedding.py").open("a") as stream:
        stream.write("EmbeddingTask.postprocess = lambda *_: {'modified': True}\n")
    command = [sys.executable, "-c", TWO_BUNDLES_SCRIPT, embedder, tmp_path]
    stdout = subprocess.check_output(command, cwd=tmp_path.anchor)
    assert json.loads(stdout) == [{"embedding": embed_text("aa")}, {"modified": True}]
