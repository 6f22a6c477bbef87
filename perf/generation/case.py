"""One model at one precision, and the runtimes that generate with it."""

import functools
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perf.generation import genai_peer, llama_peer, transformers_peer
from perf.generation.own_runtime import OwnRuntime
from perf.generation.peer import PeerInputs
from perf.generation.runtime import Runtime

PEER_MODULES = {"genai": genai_peer, "llama.cpp": llama_peer, "transformers": transformers_peer}
PEER_NAMES = list(PEER_MODULES)
Chat = list[dict[str, str]]


@dataclass(eq=False)
class GenerationCase:
    """The fields are the command's options. Each runtime is loaded once, and serves all parts."""

    directory: Path
    model: str
    precision: str
    engines: list[str]
    peers: list[str]
    threads: int
    prompt_length: int
    new_token_count: int
    iterations: int | None
    speculative_tokens: int
    prompt_set: str
    prompts_per_group: int | None

    def __post_init__(self) -> None:
        self.model_directory = self.directory / Path(self.model).name
        self.model_directory.mkdir(parents=True, exist_ok=True)
        self.open_engine = functools.cache(self._open_engine)

    def __str__(self) -> str:
        return f"{Path(self.model).name} {self.precision}"

    def get_options(self, engine: str) -> dict[str, Any]:
        """Return the keywords of `benchmark.run` for plain decoding on `engine`."""
        return {
            "models": self.model,
            "engines": engine,
            "precision": self.precision,
            "sequence_lengths": self.prompt_length,
            "generate": self.new_token_count,
            "num_threads": self.threads,
            "onnx_dir": self.directory / "onnx_models",
        }

    def open_plain_variants(self, peer_name: str) -> list[Runtime]:
        return PEER_MODULES[peer_name].open_plain_variants(self._get_peer_inputs())

    def open_speculative_variants(self, peer_name: str) -> list[Runtime]:
        return PEER_MODULES[peer_name].open_speculative_variants(self._get_peer_inputs())

    def _open_engine(self, engine: str, speculative_tokens: int = 0) -> OwnRuntime:
        options = {"speculative_tokens": speculative_tokens} if speculative_tokens else {}
        return OwnRuntime(self.get_options(engine) | options)

    def _get_peer_inputs(self) -> PeerInputs:
        workload = self.open_engine(self.engines[0]).workload
        source_directories = Path(workload.engine.job.model.directory), workload.reference_directory
        return PeerInputs(self.directory, self.model_directory, *source_directories, self.precision, self.threads)


def read_chats(prompt_set: str) -> dict[str, list[Chat]]:
    """Return the chats of `prompt_set` by group. A row's id is its group and a number."""
    chats = defaultdict(list)
    for line in (Path(__file__).with_name("prompts") / f"{prompt_set}.jsonl").read_text().splitlines():
        row = json.loads(line)
        chats[row["id"].partition("-")[0]].append(row["messages"])
    return chats
