"""A native build of llama.cpp, called through its C API, with the `ngram-simple` drafts of its server."""

import ctypes
import functools
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from perf.generation.peer import PeerInputs, PeerRuntime, run_logged

SOURCE_PATH = Path("llama_cpp_python/vendor/llama.cpp")
LIBRARY_PATH = Path("llama_build/bin")
TENSOR_TYPES = {"fp32": "f32", "int8": "q8_0"}
"""The types that the converter writes. The library repacks weights by default, where it has a kernel for that."""
NGRAM_SIZES = [(2, 4), (3, 8), (4, 16), (12, 48)]
"""The candidates for `--spec-ngram-simple-size-n` and `-m`. The last is the default."""
CONTEXT_LENGTH = 2048


def open_plain_variants(inputs: PeerInputs) -> list[PeerRuntime]:
    is_supported = inputs.precision in TENSOR_TYPES
    return [LlamaRuntime(inputs, flash_attention) for flash_attention in (True, False) if is_supported]


def open_speculative_variants(inputs: PeerInputs) -> list[PeerRuntime]:
    settings = itertools.product((True, False), NGRAM_SIZES) if inputs.precision in TENSOR_TYPES else ()
    return [LlamaRuntime(inputs, flash_attention, ngram_sizes) for flash_attention, ngram_sizes in settings]


class LlamaRuntime(PeerRuntime):
    def __init__(self, inputs: PeerInputs, flash_attention: bool, ngram_sizes: tuple[int, int] | None = None) -> None:
        name = f"llama.cpp flash_attn={'on' if flash_attention else 'off'}"
        super().__init__(name + (" ngram-simple n={} m={}".format(*ngram_sizes) if ngram_sizes else ""), inputs)
        self.api = api = _load_library(inputs.root)
        self.ngram_sizes, self.draft_function = ngram_sizes, _load_draft_function(inputs.root)
        model = _load_model(inputs.root, _convert_model(inputs))
        parameters = api.llama_context_default_params()
        parameters.n_ctx, parameters.flash_attn_type = CONTEXT_LENGTH, int(flash_attention)
        parameters.n_threads = parameters.n_threads_batch = inputs.threads
        self.context = api.llama_init_from_model(model, parameters)
        self.memory = api.llama_get_memory(self.context)
        self.vocabulary_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self.batch = api.llama_batch_init(CONTEXT_LENGTH, 0, 1)
        for index in range(CONTEXT_LENGTH):
            self.batch.n_seq_id[index], self.batch.seq_id[index][0] = 1, 0

    def start_request(self, prompt: Sequence[int], max_new_tokens: int, can_end: bool) -> Iterator[int]:
        self.api.llama_memory_clear(self.memory, True)
        return self._generate_tokens(list(prompt))

    def iter_forced_logits(self, prompt: Sequence[int], forced_tokens: Sequence[int]) -> Iterator[Any]:
        self.api.llama_memory_clear(self.memory, True)
        yield self._decode_tokens(prompt, 0, 1)[0].copy()
        for position, token in enumerate(forced_tokens[:-1], len(prompt)):
            yield self._decode_tokens([token], position, 1)[0].copy()

    def _generate_tokens(self, history: list[int]) -> Iterator[int]:
        self.step_count = 0
        new_tokens = self._decode_tokens(history, 0, 1).argmax(1).tolist()
        while True:
            history += new_tokens
            yield from new_tokens
            draft = self._draft_tokens(history) if self.ngram_sizes else []
            predictions = self._decode_tokens([history[-1], *draft], len(history) - 1, len(draft) + 1).argmax(1)
            self.step_count += 1
            accepted_count = int(np.cumprod(predictions[:-1] == draft).sum())
            if accepted_count < len(draft):
                self.api.llama_memory_seq_rm(self.memory, 0, len(history) + accepted_count, -1)
            new_tokens = predictions[: accepted_count + 1].tolist()

    def _draft_tokens(self, history: list[int]) -> list[int]:
        tokens, draft = np.array(history, np.int32), np.empty(self.ngram_sizes[1], np.int32)
        count = self.draft_function(tokens.ctypes, len(tokens), *self.ngram_sizes, draft.ctypes)
        return draft[:count].tolist()

    def _decode_tokens(self, tokens: Sequence[int], position: int, output_count: int) -> Any:
        """Return a view of the logits of the last `output_count` of `tokens`, which start at `position`."""
        batch = self.batch
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index] = token, position + index
            batch.logits[index] = index >= len(tokens) - output_count
        if status := self.api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status} for {len(tokens)} tokens at position {position}")
        return np.ctypeslib.as_array(self.api.llama_get_logits(self.context), (output_count, self.vocabulary_size))


@functools.cache
def _load_library(root: Path) -> Any:
    if not (root / LIBRARY_PATH / "libllama.so").is_file():
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON"]
        options += [f"-DLLAMA_BUILD_{name}=OFF" for name in ("COMMON", "TOOLS", "APP", "TESTS", "EXAMPLES", "SERVER")]
        run_logged(["cmake", "-S", SOURCE_PATH, "-B", LIBRARY_PATH.parent, *options], root)
        run_logged(["cmake", "--build", LIBRARY_PATH.parent, "--target", "llama", "-j", os.cpu_count()], root)
    os.environ["LLAMA_CPP_LIB_PATH"] = str(root / LIBRARY_PATH)
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    llama_cpp.llama_backend_init()
    return llama_cpp


@functools.cache
def _load_draft_function(root: Path) -> Any:
    path = root / LIBRARY_PATH / "libngram_draft.so"
    if not path.is_file():
        command = ["c++", "-O2", "-std=c++17", "-shared", "-fPIC", Path(__file__).with_name("ngram_draft.cpp")]
        command += [f"-I{SOURCE_PATH / name}" for name in ("common", "include", "ggml/include", "vendor")]
        run_logged([*command, "-o", path, root / LIBRARY_PATH / "libggml-base.so"], root)
    return ctypes.CDLL(str(path)).draft_tokens


@functools.cache
def _load_model(root: Path, path: Path) -> Any:
    api = _load_library(root)
    if not (model := api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())):
        raise RuntimeError(f"llama.cpp cannot load {path}")
    return model


def _convert_model(inputs: PeerInputs) -> Path:
    tensor_type = TENSOR_TYPES[inputs.precision]
    path = inputs.output_directory / f"{tensor_type}.gguf"
    if not path.is_file():
        partial_path = path.with_suffix(".partial")
        command = [sys.executable, SOURCE_PATH / "convert_hf_to_gguf.py", inputs.checkpoint_directory]
        run_logged([*command, "--outtype", tensor_type, "--outfile", partial_path], inputs.root)
        partial_path.rename(path)
    return path
