"""Truncation against the tokenizers of transformers."""

import itertools

import pytest

from exporters.pipeline.tokenizer import load_tokenizer
from exporters.pipeline.truncation import tokenize_truncated
from tests.support.text_pipelines import create_tokenizer, make_text

SETTINGS = {"split_special_tokens": False, "clean_up_spaces": False}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["word_piece", "byte_level", "unigram"])
def test_truncated_tokens_equal_the_library(tmp_path, kind, side):
    library = create_tokenizer(kind, truncation_side=side)
    library.save_pretrained(tmp_path)
    tokenizer = load_tokenizer(tmp_path, SETTINGS)
    texts = [make_text(word_count, word_count) for word_count in (1, 4, 6, 12, 300)]
    rows = [*zip(texts), *itertools.product(texts[:-1], repeat=2), (texts[0], texts[-1]), (texts[-1], texts[2])]
    rows += [("ab" * 1000,), (" " * 1500 + "ab ca" + " " * 1500,)]
    cases = list(itertools.product(rows, (23, 24)))
    long_pair = (make_text(400, 1), make_text(500, 2))
    cases += itertools.product([long_pair, long_pair[::-1]], (199, 200))
    for row, max_tokens in cases:
        expected = library(*row, truncation=True, max_length=max_tokens, return_token_type_ids=True)
        tokens, truncated = tokenize_truncated(tokenizer, row, max_tokens, side)
        assert tokens.ids.tolist() == expected["input_ids"], (list(map(len, row)), max_tokens)
        assert tokens.type_ids.tolist() == expected["token_type_ids"]
        assert truncated == (len(library(*row, verbose=False)["input_ids"]) > max_tokens)


@pytest.mark.parametrize("side", ["right", "left"])
def test_work_on_a_long_text_does_not_depend_on_its_length(tmp_path, monkeypatch, side):
    create_tokenizer("word_piece").save_pretrained(tmp_path)
    tokenizer, character_counts = load_tokenizer(tmp_path, SETTINGS), []
    tokenize = tokenizer.tokenize

    def record_call(texts, *arguments):
        character_counts.append(sum(map(len, texts)))
        return tokenize(texts, *arguments)

    monkeypatch.setattr(tokenizer, "tokenize", record_call)
    tokenize_truncated(tokenizer, [make_text(10_000)], 64, side)
    assert sum(character_counts) < 2000
