"""The models and the rows that are served."""

import csv
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

Row = str | tuple[str, str]
ROW_COUNT, MAX_SENTENCES_PER_PASSAGE, QUERY_WORD_COUNT = 872, 9, 6
DATASET_NAMES = ("sentences", "passages")
P99_LIMIT_MS = 100


class ServedModel(NamedTuple):
    checkpoint: str
    is_reranker: bool = False


MODELS = {
    "minilm": ServedModel("sentence-transformers/all-MiniLM-L6-v2"),
    "reranker": ServedModel("cross-encoder/ms-marco-MiniLM-L6-v2", is_reranker=True),
    "e5": ServedModel("intfloat/e5-small-v2"),
}


@dataclass(frozen=True)
class ServingCase:
    """One model on one dataset."""

    model_name: str
    dataset_name: str
    root: Path
    sst2_path: Path
    is_quick: bool
    """Restrict `tune` to one engine and precision, on fewer rows."""

    def __str__(self) -> str:
        return f"{self.model_name}_{self.dataset_name}"

    @property
    def model(self) -> ServedModel:
        return MODELS[self.model_name]

    @property
    def directory(self) -> Path:
        return self.root / str(self)

    @cached_property
    def sentences(self) -> list[str]:
        with self.sst2_path.open(newline="") as stream:
            return [row["sentence"].strip() for row in csv.DictReader(stream, delimiter="\t", quoting=csv.QUOTE_NONE)]

    @cached_property
    def rows(self) -> list[Row]:
        """SST-2's sentences, or seeded passages that join several. A reranker's rows have a short query too."""
        generator, texts = random.Random(0), self.sentences
        if self.dataset_name == "passages":
            counts = (generator.randint(1, MAX_SENTENCES_PER_PASSAGE) for _ in range(ROW_COUNT))
            texts = [" ".join(generator.sample(self.sentences, count)) for count in counts]
        if not self.model.is_reranker:
            return list(texts)
        return [(" ".join(generator.choice(self.sentences).split()[:QUERY_WORD_COUNT]), text) for text in texts]

    def write_rows(self, row_count: int = ROW_COUNT) -> Path:
        self.directory.mkdir(exist_ok=True)
        table = [["query", "document"], *self.rows] if self.model.is_reranker else [["text"], *zip(self.rows)]
        path = self.directory / f"rows_{row_count}.csv"
        with path.open("w", newline="") as stream:
            csv.writer(stream).writerows(table[: row_count + 1])
        return path
