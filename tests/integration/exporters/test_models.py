"""Model architectures, heads and checkpoints, on the engines that need no compiler."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from exporters.data.built_in import CALIBRATION, CHECK
from exporters.models import loading
from exporters.spec import ModelSpec, Shape
from tests.support.export_checks import assert_all_ok

ENGINES = ["onnxruntime", "torch", "torchscript"]


def assert_ok_rows(frame, row_count):
    assert_all_ok(frame)
    assert len(frame) == row_count


@pytest.mark.slow
def test_one_export_supports_every_shape_with_three_inputs(run_benchmark, get_tiny_model):
    grid = {"batch_sizes": [1, 2, 3], "sequence_lengths": [1, 7, 16], "input_counts": 3}
    frame = run_benchmark(get_tiny_model("bert"), engines=ENGINES, **grid)
    assert_ok_rows(frame, 27)
    assert frame[frame.engine == "onnxruntime"].artifact.nunique() == 1


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "xlnet", "swin", "resnet", "wav2vec2", "whisper", "lxmert"])
def test_representative_architecture_is_ok_on_every_engine(run_benchmark, get_tiny_model, architecture):
    assert_ok_rows(run_benchmark(get_tiny_model(architecture), engines=ENGINES, batch_sizes=3, sequence_lengths=7), 3)


@pytest.mark.parametrize("architecture", ["bart", "t5"])
@pytest.mark.parametrize("disable_io_binding", [False, True])
def test_encoder_decoder_is_ok_with_and_without_io_binding(
    run_benchmark, get_tiny_model, architecture, disable_io_binding
):
    grid = {"batch_sizes": [1, 2], "sequence_lengths": [4, 16], "input_counts": 2}
    assert_ok_rows(run_benchmark(get_tiny_model(architecture), **grid, disable_ort_io_binding=disable_io_binding), 4)


@pytest.mark.slow
@pytest.mark.parametrize("model_class", ["AutoModelForSequenceClassification", "AutoModelForQuestionAnswering"])
def test_seeded_head_is_identical_in_every_worker(run_benchmark, get_tiny_model, model_class):
    frame = run_benchmark(get_tiny_model("roberta"), engines=ENGINES, model_class=model_class, input_counts=2)
    assert_ok_rows(frame, 3)
    assert frame.top1_agreement.dropna().tolist() == ([1, 1, 1] if "Sequence" in model_class else [])


def test_seeded_pooler_is_identical_in_every_worker(run_benchmark, get_tiny_model):
    frame = run_benchmark(get_tiny_model("roberta", "AutoModelForMaskedLM"), engines=["onnxruntime", "torch"])
    assert_ok_rows(frame, 2)


def test_result_csv_has_separate_shape_columns_for_vision_and_text_models(run_benchmark, get_tiny_model):
    models = [get_tiny_model("vit"), get_tiny_model("bert")]
    frame = run_benchmark(models, engines="torch", sequence_lengths=[4, 8], result_csv="r.csv")
    assert_ok_rows(frame, 3)
    assert pd.read_csv("r.csv")[["b1", "b1_s4"]].notna().values.tolist() == [[True, False], [False, True]]


def test_cells_are_skipped_when_length_or_input_count_exceeds_model_limit(run_benchmark, get_tiny_model):
    model_directory = get_tiny_model("roberta", type_vocab_size=1)
    frame = run_benchmark(model_directory, engines="torch", sequence_lengths=[62, 63], input_counts=[2, 3])
    assert frame.status.tolist() == ["ok", "skipped", "skipped", "skipped"]
    assert "62 tokens" in frame.reason[1]
    assert "-i 2" in frame.reason[2]


def test_random_weights_and_forced_layers_need_only_config(run_benchmark, get_tiny_model, working_directory):
    (working_directory / "config_only").mkdir()
    shutil.copy(Path(get_tiny_model("bert")) / "config.json", working_directory / "config_only")
    assert "--random_weights" in run_benchmark("config_only").reason[0]
    frame = run_benchmark("config_only", engines=["onnxruntime", "torch"], random_weights=True, force_num_layers=3)
    assert_ok_rows(frame, 2)
    assert frame.attention_fused[0] == 3


def test_remote_code_runs_only_with_trust_remote_code(run_benchmark, get_tiny_model, working_directory):
    model_directory = Path(shutil.copytree(get_tiny_model("bert"), working_directory / "custom"))
    marker_path = working_directory / "executed"
    (model_directory / "modeling.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(marker_path)!r}).touch()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'custom'\n"
        "class Model(transformers.BertModel):\n    config_class = Config\n"
    )
    config = json.loads((model_directory / "config.json").read_text())
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "modeling.Config", "AutoModel": "modeling.Model"}}
    (model_directory / "config.json").write_text(json.dumps(config))
    assert "--trust_remote_code" in run_benchmark("custom", engines="torch").reason[0]
    assert not marker_path.exists()
    assert_ok_rows(run_benchmark("custom", engines="torch", trust_remote_code=True), 1)


def test_corrupt_checkpoint_does_not_fail_other_models(run_command, get_tiny_model, working_directory, onnx_dir):
    corrupt_directory = Path(shutil.copytree(get_tiny_model("bert"), working_directory / "corrupt"))
    (corrupt_directory / "model.safetensors").write_bytes(b"not weights")
    flags = ["-s", 8, "-t", 2, "--onnx_dir", onnx_dir, "-d", "d.csv"]
    exit_code, stdout, stderr = run_command("-m", "corrupt", get_tiny_model("bert"), *flags)
    assert exit_code == 1
    assert pd.read_csv("d.csv").status.tolist() == ["failed", "ok"]
    assert "corrupt are damaged" in stdout
    assert "Traceback" not in stdout + stderr


@pytest.mark.parametrize(
    ("architecture", "class_suffix"), [("bert", "MaskedLM"), ("gpt2", "LMHeadModel"), ("t5", "ConditionalGeneration")]
)
def test_upstream_lm_head_class_resolves_to_language_model(get_tiny_model, architecture, class_suffix):
    wrapper = loading.load_model(ModelSpec("m", get_tiny_model(architecture), "", model_class="AutoModelWithLMHead"))
    assert type(wrapper.model).__name__.endswith(class_suffix)


def test_speech_model_sequence_length_is_frame_count(get_tiny_model):
    wrapper = loading.load_model(ModelSpec("m", get_tiny_model("wav2vec2"), ""))
    assert wrapper.compute_outputs(wrapper.make_inputs(Shape(2, 11)))["last_hidden_state"].shape[:2] == (2, 11)


def test_pretrained_model_uses_english_inputs_and_resolves_offline_once_cached(run_benchmark, monkeypatch):
    from transformers import AutoTokenizer

    from exporters.models import checkpoint

    model_name = "sentence-transformers/all-MiniLM-L6-v2"
    frame = run_benchmark(
        model_name, engines=["onnxruntime", "torch"], precision=["fp32", "int8"], sequence_lengths=32, input_counts=3
    )
    assert_ok_rows(frame, 4)
    assert frame.relative_error.max() < 0.05
    assert frame.checkpoint.str.fullmatch("[0-9a-f]{40}").all()

    monkeypatch.setattr(checkpoint, "_download_model", lambda *_: pytest.fail("_download_model was called"))
    model_directory, identity = checkpoint.resolve_model(model_name, checkpoint.HubOptions(), True, Path())
    wrapper = loading.load_model(ModelSpec(model_name, str(model_directory), identity))
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    check_text, calibration_text = (
        tokenizer.decode(wrapper.make_inputs(Shape(1, 512), data=data)["input_ids"][0]) for data in (CHECK, CALIBRATION)
    )
    assert check_text.startswith("[CLS] ")
    assert check_text.endswith(" [SEP]")
    assert " the " in check_text
    assert not set(check_text.split(". ")[1:-1]) & set(calibration_text.split(". "))
