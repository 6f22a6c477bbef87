"""Extractive question answering: the most probable span of the context, over overlapping windows."""

from typing import Any, NamedTuple, TypedDict

import numpy as np

from ..activations import compute_softmax
from ..request import Arrays, EncodedRequest, Request, RequestError, Response
from ..text_encoder import get_texts
from ..tokenizer import SPECIAL, Tokens
from ..truncation import get_text_capacity, slice_text, split_into_windows
from .text_task import TextTask

MAX_ANSWER_TOKENS = 30
QUESTION, CONTEXT = 0, 1


class QuestionAnsweringSettings(TypedDict):
    cls_token: int | None
    """The token that the model points to when a window has no answer."""


class Span(NamedTuple):
    score: float
    start: int
    end: int
    """Character offsets in the context; `end` is exclusive."""


class QuestionAnsweringTask(TextTask):
    def preprocess(self, request: Request) -> EncodedRequest:
        """Split the context into windows. If there are several, the question gets at most half of each."""
        texts = get_texts(request)
        if len(texts) != 2:
            raise RequestError("has no context: expected a pair of a question and a context")
        tokens = self.tokenizer.tokenize([self.encoder.get_prompt(request) + texts[0], texts[1]], aligned=True)
        if not len(tokens.find_text(CONTEXT)):
            raise RequestError("has an empty context: expected a pair of a question and a context")
        token_count, max_tokens = len(tokens.ids), self.encoder.max_tokens
        if token_count > max_tokens:
            capacity = get_text_capacity(tokens, max_tokens, 2)
            question_capacity = max(capacity // 2, capacity - len(tokens.find_text(CONTEXT)))
            tokens = slice_text(tokens, QUESTION, slice(question_capacity))
        window_tokens = [tokens.select(indices) for indices in split_into_windows(tokens, CONTEXT, max_tokens)]
        windows = list(map(self.encoder.make_window, window_tokens))
        return EncodedRequest(windows, len(tokens.ids) < token_count, (texts[1], window_tokens))

    def postprocess(self, encoded: EncodedRequest, outputs: list[Arrays]) -> Response:
        context, window_tokens = encoded.context
        score, start, end = max(map(self._find_best_span, window_tokens, outputs), key=lambda span: span.score)
        return {"answer": context[start:end], "start": start, "end": end, "score": score}

    def _find_best_span(self, tokens: Tokens, outputs: Arrays) -> Span:
        """Maximize P(start) * P(end), where each is a softmax over the context's tokens and the CLS token."""
        context_indices = tokens.find_text(CONTEXT)
        is_cls = (tokens.text_indices == SPECIAL) & (tokens.ids == self.settings["task_settings"]["cls_token"])
        softmax_indices = np.concatenate([context_indices, np.flatnonzero(is_cls)])

        def get_probabilities(name: str) -> Any:
            return compute_softmax(outputs[name][softmax_indices])[: len(context_indices)]

        end_probabilities = np.pad(get_probabilities("end_logits"), (0, MAX_ANSWER_TOKENS - 1))
        ends_by_start = np.lib.stride_tricks.sliding_window_view(end_probabilities, MAX_ANSWER_TOKENS)
        scores = get_probabilities("start_logits")[:, None] * ends_by_start
        start, extra_count = np.unravel_index(scores.argmax(), scores.shape)
        offsets = tokens.offsets[context_indices]
        return Span(float(scores[start, extra_count]), int(offsets[start, 0]), int(offsets[start + extra_count, 1]))
