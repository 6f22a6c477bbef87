"""A build worker has one model's weights in memory at a time."""

import weakref

from exporters import pipeline_build
from exporters.models import loading
from exporters.spec import ModelSpec
from perf import seeded_llama
from tests.support import tiny_models


def test_build_pipeline_frees_each_model_before_loading_the_next(tmp_path, monkeypatch):
    model_references, live_counts, instantiate_model = [], [], loading._instantiate_model

    def count_and_instantiate(*arguments):
        live_counts.append(sum(reference() is not None for reference in model_references))
        model, missing_weights = instantiate_model(*arguments)
        model_references.append(weakref.ref(model))
        return model, missing_weights

    monkeypatch.setattr(loading, "_instantiate_model", count_and_instantiate)
    seeded_llama.save_checkpoint(seeded_llama.LLAMA_1B | tiny_models.LLAMA | {"vocab_size": 260}, tmp_path)
    spec = ModelSpec("llama", str(tmp_path), "shared", "AutoModelForCausalLM")
    pipeline_build.build_pipeline(tmp_path / "pipeline", spec, generates=True)
    assert live_counts == [0, 0, 0]  # With one input, with the tokenizer's inputs, and as a decoder step.
