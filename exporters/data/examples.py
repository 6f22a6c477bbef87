"""Stored examples: model inputs with the reference's outputs for them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from exporters.spec import Arrays

ARRAYS_FILENAME, INDEX_FILENAME = "examples.bin", "examples.jsonl"
"""The file of concatenated .npy arrays, and the file with one line of array offsets per example."""


@dataclass(frozen=True)
class ExpectedOutput:
    """A subset of the rows of one reference output. A row is a vector along the last axis."""

    shape: tuple[int, ...]
    width: int
    rows: Any
    values: Any

    def select_rows(self, output: Any) -> Any:
        """Return the same rows from `output`, which another engine computed."""
        return output.reshape(-1, self.width)[self.rows]


@dataclass(frozen=True)
class Example:
    inputs: Arrays
    outputs: dict[str, ExpectedOutput] = field(default_factory=dict)
    annotations: Arrays = field(default_factory=dict)
    """Additional arrays that the accuracy check needs, such as labels."""

    @property
    def is_padded(self) -> bool:
        return "attention_mask" in self.inputs and not self.inputs["attention_mask"].all()


def save_examples(directory: Path, examples: Iterable[Example]) -> None:
    """Write examples to directory, keeping only one in memory at a time."""
    with (directory / ARRAYS_FILENAME).open("wb") as stream, (directory / INDEX_FILENAME).open("w") as index_file:
        for example in examples:
            arrays = {f"input/{name}": value for name, value in example.inputs.items()}
            arrays |= {f"note/{name}": value for name, value in example.annotations.items()}
            for name, expected in example.outputs.items():
                arrays |= {f"{field_name}/{name}": value for field_name, value in vars(expected).items()}
            offsets = {}
            for key, value in arrays.items():
                offsets[key] = stream.tell()
                np.save(stream, value, allow_pickle=False)
            print(json.dumps(offsets), file=index_file)


def load_examples(directory: Path) -> list[Example]:
    return list(StoredExamples(directory))


def load_inputs(directory: Path) -> list[Arrays]:
    return [example.inputs for example in StoredExamples(directory)]


class StoredExamples:
    """A lazy sequence of the examples in a directory: each is read from disk on access."""

    def __init__(self, directory: Path) -> None:
        self.arrays_path = directory / ARRAYS_FILENAME
        self.index_lines = (directory / INDEX_FILENAME).read_bytes().splitlines()

    def __len__(self) -> int:
        return len(self.index_lines)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Example:
        return self.read_example(index)

    def read_example(self, index: int, *excluded_prefixes: str) -> Example:
        """Read the example at index, skipping the arrays whose key starts with one of excluded_prefixes.

        Callers skip large arrays that only a check needs, which would otherwise count towards the engine's memory.
        """
        groups: dict[str, Arrays] = defaultdict(dict)
        with self.arrays_path.open("rb") as stream:
            for key, offset in json.loads(self.index_lines[index]).items():
                if not key.startswith(excluded_prefixes):
                    group, name = key.split("/", 1)
                    stream.seek(offset)
                    groups[group][name] = np.load(stream)
        shapes, widths, rows = groups["shape"], groups["width"], groups["rows"]
        outputs = {
            name: ExpectedOutput(tuple(shapes[name].tolist()), int(widths[name]), rows[name], values)
            for name, values in groups["values"].items()
        }
        return Example(groups["input"], outputs, groups["note"])
