"""The bundle of a run with `--prompt` and no `--data`."""

import numpy as np
import pytest

import benchmark
from tests.support.datasets import copy_with_tokenizer, run_bundle

PROMPTS = {"query": "aa ", "document": "bb cc\n"}


@pytest.mark.slow
def test_bundle_applies_prompts_of_run_without_data(get_tiny_model, run_benchmark, tmp_path):
    from sentence_transformers import SentenceTransformer

    checkpoint = copy_with_tokenizer(get_tiny_model("bert", initializer_range=0.2), tmp_path / "checkpoint")
    library_model = SentenceTransformer(checkpoint, device="cpu")
    library_model.save(str(tmp_path / "embedder"))
    frame = run_benchmark(str(tmp_path / "embedder"), prompt=list(PROMPTS.values()))
    benchmark.recommend(frame, bundle=tmp_path / "bundle")
    for role, prompt in PROMPTS.items():
        [response] = run_bundle(tmp_path / "bundle", "--role", role, "ab cd")
        np.testing.assert_allclose(response["embedding"], library_model.encode("ab cd", prompt=prompt), atol=1e-4)
