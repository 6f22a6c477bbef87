"""onnxruntime-genai, on graphs from its own model builder."""

import functools
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from perf.generation.peer import PeerInputs, PeerRuntime, run_logged

BUILDER_OPTIONS = {
    "fp32": [()],
    "int8": [("block_size=64",)],
    "int4": [("algo_config=k_quant_mixed",)],
}
"""The variants to screen. Speculation uses the last. `accuracy_level=4` is the builder's default on the CPU."""
SPECULATIVE_OPTIONS = [
    {"ngram_size": 3, "max_draft_tokens": 4},
    {"ngram_size": 4, "max_draft_tokens": 8, "ngram_chained_lookup": True},
    {"ngram_size": 4, "min_adaptive_k": 2, "ngram_chained_lookup": True, "cooldown": True},
]


def open_plain_variants(inputs: PeerInputs) -> list[PeerRuntime]:
    return [GenaiRuntime(inputs, (*options, "prune_lm_head=true"), {}) for options in BUILDER_OPTIONS[inputs.precision]]


def open_speculative_variants(inputs: PeerInputs) -> list[PeerRuntime]:
    """The n-gram lookup needs logits at every position, so the head is not pruned."""
    return [GenaiRuntime(inputs, BUILDER_OPTIONS[inputs.precision][-1], options) for options in SPECULATIVE_OPTIONS]


class GenaiRuntime(PeerRuntime):
    def __init__(
        self, inputs: PeerInputs, builder_options: tuple[str, ...], speculative_options: Mapping[str, Any]
    ) -> None:
        option_texts = [*builder_options, *(f"{name}={value}" for name, value in speculative_options.items())]
        super().__init__(" ".join(["genai", *option_texts]), inputs)
        self.model = _load_model(_build_model(inputs, builder_options), inputs.threads)
        self.speculative_options = speculative_options

    def start_request(self, prompt: Sequence[int], max_new_tokens: int, can_end: bool) -> Iterator[int]:
        generator = self._create_generator(len(prompt) + max_new_tokens, can_end)
        return self._generate_tokens(generator, np.array(prompt, np.int32))

    def iter_forced_logits(self, prompt: Sequence[int], forced_tokens: Sequence[int]) -> Iterator[Any]:
        generator = self._create_generator(len(prompt) + len(forced_tokens), can_end=True)
        for tokens in (prompt, *([token] for token in forced_tokens[:-1])):
            generator.append_tokens(np.array(tokens, np.int32))
            yield generator.get_logits().ravel().copy()

    def _create_generator(self, max_length: int, can_end: bool) -> Any:
        import onnxruntime_genai as og

        parameters = og.GeneratorParams(self.model)
        parameters.set_search_options(max_length=max_length, min_length=0 if can_end else max_length, do_sample=False)
        if self.speculative_options:
            parameters.set_speculative_options(**self.speculative_options)
        return og.Generator(self.model, parameters)

    def _generate_tokens(self, generator: Any, prompt: Any) -> Iterator[int]:
        generator.append_tokens(prompt)
        self.step_count = -1
        try:
            while not generator.is_done():
                generator.generate_next_token()
                self.step_count += 1
                yield int(generator.get_next_tokens()[0])
        finally:
            if self.speculative_options:
                statistics = generator.get_speculative_stats()
                self.step_count = statistics["target_forward_passes"] + statistics["standard_fallback_steps"]


def _build_model(inputs: PeerInputs, builder_options: tuple[str, ...]) -> Path:
    directory = inputs.output_directory / "_".join(["genai", inputs.precision, *builder_options])
    if not (directory / "genai_config.json").is_file():
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", inputs.provider]
        command += ["-p", inputs.precision, "-i", inputs.checkpoint_directory, "-o", directory]
        command += ["--extra_options", "hf_token=false"]
        run_logged([*command, *builder_options], inputs.root, os.environ | {"PYTHONPATH": str(inputs.root / "site")})
    return directory


@functools.cache
def _load_model(directory: Path, threads: int) -> Any:
    import onnxruntime_genai as og

    config = og.Config(str(directory))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    return og.Model(config)
