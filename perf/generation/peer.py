"""What the peers share: the model's files, and the check of their logits."""

import subprocess
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from exporters.data.examples import StoredExamples
from exporters.precision.head import compute_kl_divergences
from perf.generation.runtime import Runtime


class PeerInputs(NamedTuple):
    root: Path
    """DIRECTORY, which has the peers' code."""
    output_directory: Path
    """The directory of this model's converted files."""
    checkpoint_directory: Path
    reference_directory: Path
    precision: str
    threads: int
    provider: str = "cpu"
    """The execution provider that onnxruntime-genai builds for."""


class PeerRuntime(Runtime):
    def __init__(self, name: str, inputs: PeerInputs) -> None:
        self.name, self.inputs = name, inputs

    @abstractmethod
    def iter_forced_logits(self, prompt: Sequence[int], forced_tokens: Sequence[int]) -> Iterator[Any]:
        """Yield the logits that precede each of `forced_tokens`, which are decoded one at a time."""

    def describe_accuracy(self) -> str:
        examples = list(StoredExamples(self.inputs.reference_directory))
        sizes = f"{examples[0].inputs['input_ids'].shape[1]}+{len(examples[0].annotations['forced'])}"
        path = self.inputs.output_directory / f"{self.name}, {self.inputs.precision}, {sizes}.txt"
        if not path.is_file():
            divergences = []
            for example in examples:
                prompt = example.inputs["input_ids"][example.inputs["attention_mask"] > 0].tolist()
                logits = np.stack(list(self.iter_forced_logits(prompt, example.annotations["forced"][:, 0].tolist())))
                expected = example.annotations["logits"][:, 0]
                divergences.extend(compute_kl_divergences(expected, logits[example.annotations["steps"]]))
            path.write_text(f"KL {np.mean(divergences):.4f}")
        return path.read_text()


def run_logged(command: Sequence[Any], root: Path, environment: Mapping[str, str] | None = None) -> None:
    log_path = root / "peers.log"
    with log_path.open("a") as log:
        result = subprocess.run(list(map(str, command)), cwd=root, env=environment, stdout=log, stderr=log)
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command[:3]))} exited with {result.returncode}: see {log_path}")
