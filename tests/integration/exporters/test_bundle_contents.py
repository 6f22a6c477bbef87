"""The example that a bundle checks when it loads."""

from exporters.bundle.contents import write_pipeline_files
from exporters.pipeline.decoding import CHECK_STEP_COUNT, compute_check_logits
from exporters.pipeline.settings import PipelineOptions
from tests.support.generative_models import VOCABULARY_SIZE, open_generation_pipeline, save_generative_model

POSITION_COUNT = 24


def test_check_of_decoder_fits_its_positions_when_sample_prompts_fill_them(tmp_path):
    checkpoint, bundle_directory = tmp_path / "checkpoint", tmp_path / "bundle"
    save_generative_model("gpt2", checkpoint, n_positions=POSITION_COUNT)
    _, decoder = open_generation_pipeline(checkpoint, "gpt2")
    bundle_directory.mkdir()
    input_names = ["input_ids", "attention_mask"]
    contents = write_pipeline_files(bundle_directory, tmp_path, checkpoint / "pipeline", PipelineOptions(), input_names)
    assert contents.inputs["input_ids"].shape[1] == POSITION_COUNT - CHECK_STEP_COUNT
    assert compute_check_logits(decoder, contents.inputs, None).shape[1] == VOCABULARY_SIZE
