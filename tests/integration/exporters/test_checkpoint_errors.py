"""Corrupt checkpoints, and models that cannot be downloaded."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
from safetensors.numpy import load_file, save_file

import benchmark
from tests.support.system_resources import reserve_closed_port

WEIGHTS_FILENAME = "model.safetensors"
INDEX_FILENAME = f"{WEIGHTS_FILENAME}.index.json"


def make_file_writer(filename, content, remove_weights=False):
    """Return a function that writes `content` to `filename` in a model directory."""

    def write_file(model_directory):
        (model_directory / filename).write_text(content)
        if remove_weights:
            (model_directory / WEIGHTS_FILENAME).unlink()

    return write_file


def make_weights_editor(transform):
    """Return a function that applies `transform` to the state dict in a model directory."""

    def edit_weights(model_directory):
        weights_path = model_directory / WEIGHTS_FILENAME
        save_file(transform(load_file(weights_path)), weights_path, {"format": "pt"})

    return edit_weights


def truncate_weights(model_directory):
    os.truncate(model_directory / WEIGHTS_FILENAME, 50_000)


def change_intermediate_size(model_directory):
    config_path = model_directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"intermediate_size": 12}))


def add_name_prefix(state_dict):
    return {f"_orig_mod.{name}": tensor for name, tensor in state_dict.items()}


def remove_layer(state_dict):
    return {name: tensor for name, tensor in state_dict.items() if ".1." not in name}


def fill_with_nan(state_dict):
    return {name: tensor * float("nan") for name, tensor in state_dict.items()}


CORRUPTIONS = {
    "truncated": (truncate_weights, "damaged or incomplete"),
    "pointer": (make_file_writer(WEIGHTS_FILENAME, "version 1\noid sha256:ab\nsize 12\n"), "damaged or incomplete"),
    "pickle": (make_file_writer("pytorch_model.bin", "garbage", remove_weights=True), "damaged or incomplete"),
    "index": (make_file_writer(INDEX_FILENAME, "{}", remove_weights=True), "index.json is damaged"),
    "shard": (make_file_writer(INDEX_FILENAME, '{"weight_map": {"a": "absent"}}', remove_weights=True), "a shard"),
    "config": (make_file_writer("config.json", '{"model_type": "be'), "not a valid JSON"),
    "sizes": (change_intermediate_size, "where config.json gives [12]"),
    "tokenizer": (make_file_writer("tokenizer.json", '{"a'), "the tokenizer in"),
    "renamed": (make_weights_editor(add_name_prefix), "lacks 15 of 15"),
    "layer": (make_weights_editor(remove_layer), "lacks 6 of 15"),
    "nan": (make_weights_editor(fill_with_nan), "not finite"),
}
"""By directory name, a function that corrupts a checkpoint, and the expected substring of the row's reason."""


def test_corrupt_checkpoint_fails_with_cause_and_does_not_affect_other_models(
    run_benchmark, get_tiny_model, working_directory
):
    for name, (corrupt_checkpoint, _) in CORRUPTIONS.items():
        corrupt_checkpoint(shutil.copytree(get_tiny_model("bert"), working_directory / name))
    *corrupt_rows, intact_row = run_benchmark([*CORRUPTIONS, get_tiny_model("bert")], engines="torch").itertuples()
    for row, (_, expected_reason) in zip(corrupt_rows, CORRUPTIONS.values(), strict=True):
        assert row.status == "failed", row.reason
        assert expected_reason in row.reason
    assert intact_row.status == "ok"


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("bert", {"force_num_layers": 4}), ("t5", {"model_class": "AutoModelForQuestionAnswering"})],
)
def test_added_layers_and_heads_may_be_randomly_initialized(run_benchmark, get_tiny_model, architecture, options):
    assert run_benchmark(get_tiny_model(architecture), engines="torch", **options).reason.tolist() == [""]


class FakeHubHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403 if "gated" in self.path else 404)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET


def get_download_errors(hub_port, *model_ids):
    """Run `model_ids` against the hub at the loopback port `hub_port`, and return the reason of each row."""
    environment = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub_port}",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "no_proxy": "*",
    }
    command = [sys.executable, "-m", "benchmark", "-m", *model_ids, "-s", "8", "-c", "downloads"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return benchmark.load("csv").reason.tolist()


def test_gated_or_misspelled_model_id_fails_with_hint(working_directory):
    with http.server.HTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        gated_reason, misspelled_reason = get_download_errors(server.server_port, "org/gated", "org/misspelled")
        server.shutdown()
    assert "is gated: accept its terms" in gated_reason
    assert "check its spelling" in misspelled_reason


def test_unreachable_hub_fails_with_connection_error(working_directory):
    with reserve_closed_port() as port:
        [reason] = get_download_errors(port, "org/name")
    assert "the network" in reason
    assert "refused" in reason
