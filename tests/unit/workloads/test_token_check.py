"""The check of generation under teacher forcing, with a fake decoder."""

import numpy as np
import pytest

from benchmark.core.config import Config
from benchmark.workloads.token_check import TokenCheck
from exporters.data.examples import Example

LOGITS_BY_TOKEN = np.random.default_rng(0).normal(size=(40, 40)).astype(np.float32)
FORCED_TOKENS = np.arange(2, 34)
WIDTHS = [1, 2, 3, 4, 6, 8]


class BigramDecoder:
    """Its logits depend only on the last token. Those of a step of `faulty_width` tokens are in reverse order."""

    def __init__(self, faulty_width=0, vocabulary_size=40):
        self.faulty_width, self.vocabulary_size = faulty_width, vocabulary_size

    def advance(self, tokens, positions, lengths):
        return self.verify_tokens(tokens[:, -1:], positions, lengths)[:, 0]

    def verify_tokens(self, tokens, positions, lengths):
        self.last_logits = LOGITS_BY_TOKEN[tokens[0]][:: -1 if tokens.shape[1] == self.faulty_width else 1]
        return self.last_logits.argmax(-1)[None]

    def logits(self):
        return self.last_logits[:, : self.vocabulary_size]


def check_decoder(decoder):
    annotations = {
        "forced": FORCED_TOKENS[:, None],
        "checked_rows": np.array([0]),
        "steps": np.arange(len(FORCED_TOKENS)),
        "logits": LOGITS_BY_TOKEN[FORCED_TOKENS - 1, None],
    }
    example = Example({"input_ids": np.array([[1]]), "attention_mask": np.array([[1]])}, annotations=annotations)
    token_check = TokenCheck(Config("m", "torch"), WIDTHS)
    token_check.add_forced_run(example, decoder, {"start_token": None, "rescale_length": 0})
    return token_check.get_result(1e-4)[1]


def test_token_check_passes_correct_wide_steps():
    assert check_decoder(BigramDecoder()) == ""


@pytest.mark.parametrize("width", WIDTHS[1:])
def test_token_check_fails_if_one_step_width_is_wrong(width):
    assert "logits differ" in check_decoder(BigramDecoder(faulty_width=width))


def test_token_check_names_shape_mismatch():
    assert check_decoder(BigramDecoder(vocabulary_size=39)) == "the logits have shape (1, 39): expected (1, 40)"
