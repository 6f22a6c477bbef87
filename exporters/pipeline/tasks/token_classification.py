"""Tags and entities of whole words, as transformers' pipeline gives them with `aggregation_strategy="first"`."""

from itertools import accumulate
from statistics import fmean
from typing import Any, NamedTuple, TypedDict

import numpy as np

from ..activations import compute_softmax
from ..request import Arrays, EncodedRequest, Request, RequestError, Response
from ..text_encoder import get_texts
from ..tokenizer import SPECIAL, Tokens
from ..truncation import split_into_windows
from .text_task import TextTask

OUTSIDE_TAG = "O"


class TokenClassificationSettings(TypedDict):
    classes: list[str]
    unknown_token: int | None


class Entity(TypedDict):
    text: str
    label: str
    start: int
    end: int
    score: float


class TaggedWord(NamedTuple):
    tag: str
    score: float
    start: int
    end: int


class TaggingContext(NamedTuple):
    text: str
    words: tuple[str, ...]
    tokens: Tokens
    """Of the whole text."""
    window_indices: list[Any]
    """Each window's indices into `tokens`."""


class TokenClassificationTask(TextTask):
    def preprocess(self, request: Request) -> EncodedRequest:
        text, *other_texts = get_texts(request)
        if other_texts:
            raise RequestError("is a pair, and token classification takes one text")
        if self.encoder.get_prompt(request):
            raise RequestError("has a prompt, and token classification takes none: remove --prompt")
        if request.words:
            tokens = self.tokenizer.tokenize_words(request.words)
            word_starts = np.array([0, *accumulate(len(word) + 1 for word in request.words)])
            tokens = tokens._replace(offsets=tokens.offsets + word_starts[tokens.word_indices, None])
        else:
            tokens = self.tokenizer.tokenize([text], aligned=True)
        window_indices = split_into_windows(tokens, 0, self.encoder.max_tokens)
        windows = [self.encoder.make_window(tokens.select(indices)) for indices in window_indices]
        return EncodedRequest(windows, context=TaggingContext(text, request.words, tokens, window_indices))

    def postprocess(self, encoded: EncodedRequest, outputs: list[Arrays]) -> Response:
        context: TaggingContext = encoded.context
        probabilities = [compute_softmax(window_outputs["logits"]) for window_outputs in outputs]
        entities = []
        for indices, window_probabilities in zip(context.window_indices, probabilities):
            words = self._tag_words(context.text, context.tokens.select(indices), window_probabilities)
            entities += _group_entities(context.text, words)
        if len(outputs) > 1:
            entities = _remove_overlaps(entities)
        return {"tags": self._get_tags(context, _merge_windows(context, probabilities)), "entities": entities}

    def _tag_words(self, text: str, tokens: Tokens, probabilities: Any) -> list[TaggedWord]:
        """Return each word with the most probable tag of its first token."""
        settings: TokenClassificationSettings = self.settings["task_settings"]
        is_text = tokens.text_indices != SPECIAL
        tokens, probabilities = tokens.select(is_text), probabilities[is_text]
        starts_word = np.logical_or(
            self.tokenizer.find_word_starts(tokens, text), tokens.ids == settings["unknown_token"]
        )
        words: list[TaggedWord] = []
        for is_start, (start, end), row in zip(starts_word, tokens.offsets.tolist(), probabilities):
            if is_start or not words:
                words.append(TaggedWord(settings["classes"][row.argmax()], float(row.max()), start, end))
            else:
                words[-1] = words[-1]._replace(end=end)
        return words

    def _get_tags(self, context: TaggingContext, probabilities: Any) -> list[list[str]]:
        """Return [word, tag] for each word. A word of the request that has no token gets `OUTSIDE_TAG`."""
        if not context.words:
            words = _join_partial_words(context.text, self._tag_words(context.text, context.tokens, probabilities))
            return [[context.text[word.start : word.end].strip(), word.tag] for word in words]
        classes = self.settings["task_settings"]["classes"]
        word_indices, first_tokens = np.unique(context.tokens.word_indices, return_index=True)
        tags = {word: classes[tag] for word, tag in zip(word_indices.tolist(), probabilities[first_tokens].argmax(-1))}
        return [[word, tags.get(index, OUTSIDE_TAG)] for index, word in enumerate(context.words)]


def _join_partial_words(text: str, words: list[TaggedWord]) -> list[TaggedWord]:
    """Join what the library's rule leaves as separate words: a lone space token, and the bytes of one character."""
    joined: list[TaggedWord] = []
    for word in words:
        if joined and (word.start < joined[-1].end or not text[joined[-1].start : joined[-1].end].strip()):
            joined[-1] = joined[-1]._replace(end=word.end)
        else:
            joined.append(word)
    return [word for word in joined if text[word.start : word.end].strip()]


def _merge_windows(context: TaggingContext, probabilities: list[Any]) -> Any:
    """Return each token's probabilities from the window in which it is farthest from an edge."""
    token_count = len(context.tokens.ids)
    merged, best_distances = np.zeros((token_count, probabilities[0].shape[-1])), np.full(token_count, -1)
    for indices, window_probabilities in zip(context.window_indices, probabilities):
        distances = np.minimum(np.arange(len(indices)), np.arange(len(indices))[::-1])
        is_better = distances > best_distances[indices]
        merged[indices[is_better]] = window_probabilities[is_better]
        best_distances[indices[is_better]] = distances[is_better]
    return merged


def _group_entities(text: str, words: list[TaggedWord]) -> list[Entity]:
    """Join consecutive words of one type. A B- tag starts a new entity."""

    def get_type(tag: str) -> str:
        return tag[2:] if tag.startswith(("B-", "I-")) else tag

    groups: list[list[TaggedWord]] = []
    for word in words:
        if groups and not word.tag.startswith("B-") and get_type(word.tag) == get_type(groups[-1][-1].tag):
            groups[-1].append(word)
        else:
            groups.append([word])
    entities: list[Entity] = []
    for group in groups:
        label, start, end = group[0].tag.split("-", 1)[-1], group[0].start, group[-1].end
        if label != OUTSIDE_TAG:
            score = fmean(word.score for word in group)
            entities.append({"text": text[start:end], "label": label, "start": start, "end": end, "score": score})
    return entities


def _remove_overlaps(entities: list[Entity]) -> list[Entity]:
    """Of the entities that overlap, keep the longest, and then the one with the highest score."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda entity: entity["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=lambda other: (other["end"] - other["start"], other["score"]))
        else:
            kept.append(entity)
    return kept
