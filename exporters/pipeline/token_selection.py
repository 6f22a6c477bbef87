"""Select a sequence's next token under its checkpoint's generation_config, as transformers' `generate` does."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .decoding import NOT_FORCED
from .sampling import SamplingOptions


class TokenRules(NamedTuple):
    """The fields of transformers' `GenerationConfig` that change the logits, with their names and neutral values."""

    sequence_bias: Sequence[tuple[Sequence[int], float]] = ()
    encoder_repetition_penalty: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Sequence[int]] = ()
    min_length: int = 0
    min_new_tokens: int | None = None
    """Overrides `min_length`, which includes the prompt."""
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | list[int] | None = None
    exponential_decay_length_penalty: tuple[int, float] | None = None
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()


class SelectionSettings(NamedTuple):
    """What all sequences of one call share."""

    rules: TokenRules
    end_tokens: Sequence[int]
    prefix_tokens: Sequence[int]
    """Follow the start token, and count as part of the prompt. `NOT_FORCED` selects one of `language_tokens`."""
    language_tokens: Sequence[int]
    max_new_tokens: int
    sampling: SamplingOptions


class TokenSelector:
    """The state of one sequence. `prompt` is the decoder's; `source` is the encoder's tokens, or else the prompt."""

    def __init__(self, settings: SelectionSettings, prompt: Sequence[int], source: Sequence[int]) -> None:
        self.settings, self.rules = settings, settings.rules
        self.tokens = list(prompt)
        self.prompt_length = len(prompt) + len(settings.prefix_tokens)
        self.seen_tokens, self.source_tokens = set(prompt), set(source)
        self.ngrams = _NgramIndex(self.rules.no_repeat_ngram_size, prompt)
        self.source_ngrams = _NgramIndex(self.rules.encoder_no_repeat_ngram_size, source)
        # Each sequence has its own generator, so that its tokens do not depend on the rest of its batch.
        self.random_generator = np.random.default_rng(settings.sampling.seed)

    def select_token(self, predicted_token: int, get_logits: Callable[[], Any]) -> int:
        """Append and return the next token. `predicted_token` is the argmax that the device computed.

        `get_logits` is called only if sampling is on, or if a rule can change the argmax.
        """
        token = self._find_forced_token(get_logits)
        if token is None:
            token = self._find_free_token(predicted_token, get_logits)
        self.tokens.append(token)
        self.seen_tokens.add(token)
        self.ngrams.add_final_ngram(self.tokens)
        return token

    @property
    def new_token_count(self) -> int:
        """Negative while the prefix is incomplete."""
        return len(self.tokens) - self.prompt_length

    def _find_forced_token(self, get_logits: Callable[[], Any]) -> int | None:
        if self.new_token_count < 0:
            token, languages = self.settings.prefix_tokens[self.new_token_count], list(self.settings.language_tokens)
            return languages[get_logits()[languages].argmax()] if token == NOT_FORCED else token
        if self.rules.forced_eos_token_id is not None and self.new_token_count == self.settings.max_new_tokens - 1:
            return int(np.min(self.rules.forced_eos_token_id))
        return self.rules.forced_bos_token_id if len(self.tokens) == 1 else None

    def _find_free_token(self, predicted_token: int, get_logits: Callable[[], Any]) -> int:
        sampling, banned_tokens = self.settings.sampling, self._get_banned_tokens()
        if not (sampling.temperature or predicted_token in banned_tokens or self._can_rescore(predicted_token)):
            return predicted_token
        logits = self._rescore_logits(np.array(get_logits(), np.float32))
        logits[[token for token in banned_tokens if token < len(logits)]] = -np.inf
        if not sampling.temperature:
            return int(logits.argmax())
        return int(self.random_generator.choice(len(logits), p=sampling.compute_probabilities(logits)))

    def _get_banned_tokens(self) -> set[int]:
        rules, end_tokens = self.rules, self.settings.end_tokens
        banned_tokens = {
            *rules.suppress_tokens,
            *self.ngrams.get_continuations(self.tokens),
            *self.source_ngrams.get_continuations(self.tokens),
        }
        for *context, token in rules.bad_words_ids:
            if self._ends_with(context) and (context or token not in end_tokens):
                banned_tokens.add(token)
        min_new_tokens = rules.min_length - self.prompt_length if rules.min_new_tokens is None else rules.min_new_tokens
        if self.new_token_count < min_new_tokens:
            banned_tokens.update(end_tokens)
        if self.new_token_count == int(self.prompt_length == 1 and rules.forced_bos_token_id is not None):
            banned_tokens.update(rules.begin_suppress_tokens)
        return banned_tokens

    def _can_rescore(self, predicted_token: int) -> bool:
        """Return whether `_rescore_logits` may lower the logit of `predicted_token`, or raise another."""
        rules = self.rules
        return bool(
            rules.sequence_bias
            or rules.exponential_decay_length_penalty
            or rules.encoder_repetition_penalty != 1
            or rules.repetition_penalty < 1
            or (rules.repetition_penalty > 1 and predicted_token in self.seen_tokens)
        )

    def _rescore_logits(self, logits: Any) -> Any:
        rules = self.rules
        for (*context, token), bias in rules.sequence_bias:
            logits[token] += bias if self._ends_with(context) else 0
        _penalize_tokens(logits, self.source_tokens, 1 / rules.encoder_repetition_penalty)
        _penalize_tokens(logits, self.seen_tokens, rules.repetition_penalty)
        if rules.exponential_decay_length_penalty:
            start, factor = rules.exponential_decay_length_penalty
            end_tokens = list(self.settings.end_tokens)
            logits[end_tokens] += abs(logits[end_tokens]) * (factor ** max(0, self.new_token_count - start) - 1)
        return logits

    def _ends_with(self, context: list[int]) -> bool:
        return not context or self.tokens[-len(context) :] == context


class _NgramIndex:
    """The last token of each n-gram of a sequence, by the tokens before it. A `size` of 0 indexes nothing."""

    def __init__(self, size: int, tokens: Sequence[int]) -> None:
        self.size = size
        self.continuations: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for end in range(size, len(tokens) + 1) if size else ():
            self.add_final_ngram(tokens[end - size : end])

    def add_final_ngram(self, tokens: Sequence[int]) -> None:
        if 0 < self.size <= len(tokens):
            self.continuations[tuple(tokens[-self.size : -1])].add(tokens[-1])

    def get_continuations(self, tokens: Sequence[int]) -> set[int]:
        """Return the tokens that would complete an indexed n-gram if they followed `tokens`."""
        return self.continuations.get(tuple(tokens[max(0, len(tokens) - self.size + 1) :]), set())


def _penalize_tokens(logits: Any, tokens: set[int], penalty: float) -> None:
    if penalty != 1:
        indices = list(tokens)
        logits[indices] = np.where(logits[indices] < 0, logits[indices] * penalty, logits[indices] / penalty)
