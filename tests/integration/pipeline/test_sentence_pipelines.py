"""Embedders and cross-encoders against sentence-transformers."""

import numpy as np
import pytest

from tests.support.text_pipelines import EagerPipeline, create_tokenizer, make_varied_texts, save_text_model

pytestmark = pytest.mark.timeout(120)  # The first test imports the libraries.

TEXTS = make_varied_texts()
PAIRS = [(TEXTS[2], text) for text in TEXTS]
PROMPTS = {"query": "fa fb: ", "document": "ea: ", "default": "da db dc "}
CHAT_TEMPLATE = "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"


def save_embedder(directory, architecture, tokenizer, pooling_options, **options):
    """Save an embedder, and return it as the library loads it."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    transformer = modules.Transformer(save_text_model(directory / "base", architecture, "AutoModel", tokenizer))
    layers = [transformer, modules.Pooling(32, **pooling_options), modules.Normalize()]
    SentenceTransformer(modules=layers, device="cpu", **options).save(str(directory / "model"), create_model_card=False)
    return SentenceTransformer(str(directory / "model"), device="cpu")


def assert_embeddings_equal(responses, expected):
    np.testing.assert_allclose([response["embedding"] for response in responses], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("architecture", "tokenizer_options", "pooling_options"),
    [
        ("roberta", {}, {}),
        ("roberta", {}, {"include_prompt": False}),
        ("llama", {"chat_template": CHAT_TEMPLATE}, {"pooling_mode": "lasttoken"}),
    ],
    ids=["prompts", "prompt_excluded", "chat_template"],
)
def test_embedding_equals_encode_for_each_role(tmp_path, architecture, tokenizer_options, pooling_options):
    tokenizer = create_tokenizer("byte_level", **tokenizer_options)
    options = {"prompts": PROMPTS, "default_prompt_name": "default", "truncate_dim": 20}
    library = save_embedder(tmp_path, architecture, tokenizer, pooling_options, **options)
    pipeline = EagerPipeline(tmp_path / "model", "SentenceTransformer", tmp_path / "pipeline")
    assert_embeddings_equal(pipeline.predict(TEXTS), library.encode(TEXTS))
    assert_embeddings_equal(pipeline.predict(TEXTS, "query"), library.encode_query(TEXTS))
    assert_embeddings_equal(pipeline.predict(TEXTS, "document"), library.encode_document(TEXTS))
    for role, prompt in {"query": "cb cc ", "document": ""}.items():
        responses = pipeline.predict(TEXTS, role, prompts=("cb cc ", ""))
        assert_embeddings_equal(responses, library.encode(TEXTS, prompt=prompt))


@pytest.mark.parametrize("activation", ["Identity", "Sigmoid"])
def test_score_equals_predict_with_the_saved_activation(tmp_path, activation):
    import torch
    from sentence_transformers import CrossEncoder

    model_class, tokenizer = "AutoModelForSequenceClassification", create_tokenizer("word_piece")
    base = save_text_model(tmp_path / "base", "bert", model_class, tokenizer, num_labels=1)
    library = CrossEncoder(base, device="cpu", activation_fn=getattr(torch.nn, activation)())
    library.save(str(tmp_path / "model"), create_model_card=False)
    pairs = [*PAIRS, (TEXTS[2], "")]
    responses = EagerPipeline(tmp_path / "model", model_class, tmp_path / "pipeline").predict(pairs)
    np.testing.assert_allclose([response["score"] for response in responses], library.predict(pairs), atol=1e-5)


def test_score_of_a_cross_encoder_with_modules_equals_predict(tmp_path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.sentence_transformer import modules

    base = save_text_model(tmp_path / "base", "bert", "AutoModel", create_tokenizer("word_piece"))
    layers = [modules.Transformer(base), modules.Pooling(32, "cls"), modules.Dense(32, 32), modules.LayerNorm(32)]
    layers.append(modules.Dense(32, 1, module_output_name="scores"))
    CrossEncoder(modules=layers, device="cpu").save(str(tmp_path / "model"), create_model_card=False)
    expected = CrossEncoder(str(tmp_path / "model"), device="cpu").predict(PAIRS)
    responses = EagerPipeline(tmp_path / "model", "CrossEncoder", tmp_path / "pipeline").predict(PAIRS)
    np.testing.assert_allclose([response["score"] for response in responses], expected, atol=1e-5)
