"""transformers' `generate`, which is in fp32 at every precision."""

import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from perf.generation.peer import PeerInputs
from perf.generation.runtime import Runtime


def open_plain_variants(inputs: PeerInputs) -> list[Runtime]:
    return [TransformersRuntime(inputs)]


def open_speculative_variants(inputs: PeerInputs) -> list[Runtime]:
    return []


class TransformersRuntime(Runtime):
    """`generate` runs in a thread of its own, because it reports tokens only to a callback."""

    name = "transformers fp32"

    def __init__(self, inputs: PeerInputs) -> None:
        import torch
        import transformers

        self.executor = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(inputs.threads,))
        self.model = transformers.AutoModelForCausalLM.from_pretrained(inputs.checkpoint_directory, dtype=torch.float32)

    def start_request(self, prompt: Sequence[int], max_new_tokens: int, can_end: bool) -> Iterator[int]:
        import torch

        tokens: queue.SimpleQueue[int | None] = queue.SimpleQueue()

        def record_token(_: Any, scores: Any) -> Any:
            tokens.put(int(scores.argmax()))
            return scores

        options = {"max_new_tokens": max_new_tokens, "min_new_tokens": 0 if can_end else max_new_tokens}
        future = self.executor.submit(
            self.model.generate, torch.tensor([prompt]), do_sample=False, logits_processor=[record_token], **options
        )
        future.add_done_callback(lambda _: tokens.put(None))
        try:
            yield from iter(tokens.get, None)
        finally:
            self.step_count = future.result().shape[1] - len(prompt) - 1

    def describe_accuracy(self) -> str:
        return "the reference"
