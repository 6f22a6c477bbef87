"""Workloads for greedy generation with a KV cache."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from benchmark.core.config import Config
from benchmark.core.errors import UsageError
from benchmark.core.options import Options, option
from benchmark.core.sweep import GRID, Sweep
from benchmark.engines import registry
from benchmark.engines.base import Generator
from benchmark.results.row import Accuracy
from benchmark.workloads.base import Workload
from benchmark.workloads.dataset_workload import LOGITS_KEY, DatasetWorkload, get_batching
from exporters import steps
from exporters.cache.store import Artifact, BuildStep
from exporters.data.base import DataSource
from exporters.data.dataset import Dataset
from exporters.spec import DECODE, GENERATION_HEADS, Arrays, ModelInfo, ModelSpec, Precision, Shape, Unsupported

if TYPE_CHECKING:
    from exporters.cache.metadata import DatasetGenerationReferenceMetadata, GenerationReferenceMetadata
    from exporters.data.examples import Example
    from exporters.pipeline.decoding import CachedDecoder
    from exporters.pipeline.speculation import StepCosts

WARM_UP_STEPS = 5
"""Enough steps for an engine to compile its two shapes and to capture a CUDA graph."""
DECODE_METRICS = ("token_ms", "tokens_per_s", "tokens_per_step")


@dataclass(frozen=True)
class GenerationGridOptions(Options):
    """The values to sweep. Each combination becomes one Config's `GenerationOptions`."""

    # fmt: off
    generate: tuple[int, ...] = option(GRID, int, (),
        "generate this many tokens, greedily and with a KV cache; -s is the prompt's length", limits=(1, 32_767))
    # fmt: on

    def check_conflicts(self, sweep: Sweep, is_applicable: bool) -> None:
        for name in ("input_counts", "components", "calibration_data"):
            if self.generate and name in sweep.get_non_default_values():
                raise UsageError(f"--generate cannot be used with --{name}")
        if any(sweep.grid.speculative_tokens) and not self.generate:
            raise UsageError("--speculative_tokens needs --generate")


class Generate(Workload[Generator]):
    """Greedy generation. One step is a complete request: the prefill, then the decode steps."""

    options = (GenerationGridOptions,)
    default_heads = GENERATION_HEADS
    stage = DECODE
    min_paired_iterations = 2
    searches_reply = False
    """Whether drafts also come from the reply. After a synthetic prompt, a model tends to repeat itself."""

    @classmethod
    def get_static_columns(cls, config: Config) -> dict[str, Any]:
        return {"new_tokens": config.generation.new_token_count, "can_generate": False}

    @classmethod
    def get_unsupported_reason(cls, config: Config, model: ModelSpec) -> str:
        if model.graph:
            return "an ONNX file is timed on one forward pass: to generate, name its checkpoint"
        if config.precision == Precision.MIXED:
            return "a mix is calibrated for one forward pass: to generate, use int8"
        return registry.get_entry(config.engine).get_generation_unsupported_reason(config)

    @classmethod
    def fit_shape(cls, shape: Shape, info: ModelInfo) -> Shape:
        return shape if info.modality == "text" else Shape(shape.batch_size, 0)

    @classmethod
    def get_length_error(cls, config: Config, shape: Shape, info: ModelInfo) -> str:
        if config.speculative_tokens and shape.batch_size > 1:
            return "--speculative_tokens needs -b 1: the rows of a batch would accept drafts of different lengths"
        prompt_length = 1 if info.parts else max(1, shape.sequence_length)
        if 0 < info.most_positions < prompt_length + config.generation.new_token_count:
            return f"this model's decoder takes at most {info.most_positions} tokens, input and generated combined"
        return super().get_length_error(config, shape, info)

    @classmethod
    def reference(cls, config: Config, model: ModelSpec, data: DataSource, shape: Shape) -> BuildStep:
        size = get_batching(config, model, shape) if isinstance(data, Dataset) else shape
        return steps.make_generation_reference_step(model, data, size, config.generation.new_token_count)

    def __init__(self, engine: Generator, reference: "Artifact[GenerationReferenceMetadata]") -> None:
        from exporters.data import examples  # Import lazily, so that `--help` does not import NumPy.
        from exporters.pipeline import decoding

        super().__init__(engine, reference)
        if engine.config.speculative_tokens and (reason := engine.get_speculation_unsupported_reason()):
            raise Unsupported(f"--speculative_tokens is not supported: {reason}")
        self.metadata = reference.metadata
        self.reference_directory = reference.directory
        self.generate_loop = partial(decoding.generate_tokens, rescale_length=self.metadata["rescale_length"])
        self.examples = examples.StoredExamples(reference.directory)
        self.example = self.examples.read_example(0, LOGITS_KEY)
        self.new_token_count = self.timed_token_count = engine.config.generation.new_token_count
        self.step_costs: StepCosts = {}
        """Empty unless the Config speculates."""
        self.series = {name: [] for name in ("ttft_ms", *(DECODE_METRICS if self.new_token_count > 1 else ()))}

    def create_decoder(self, inputs: Arrays, token_count: int, searches_reply: bool) -> "CachedDecoder":
        """Return the decoder for one request. It speculates if the Config does and `inputs` has one row."""
        if not self.step_costs or _count_rows(inputs) > 1:
            return self.engine
        from exporters.pipeline import decoding, prompt_lookup, speculation

        [prompt] = decoding.get_unpadded_tokens(inputs)
        drafter = prompt_lookup.PromptLookup(prompt, self.step_costs, self.metadata["end_tokens"], searches_reply)
        return speculation.SpeculativeDecoder(self.engine, drafter, token_count)

    def generate_tokens(self, example: "Example", token_count: int) -> Iterator[Any]:
        self.decoder = self.create_decoder(example.inputs, token_count, self.searches_reply)
        start_token, first_tokens = self.metadata["start_token"], self.metadata["first_tokens"]
        return self.generate_loop(self.decoder, example.inputs, start_token, token_count, first_tokens)

    def prepare(self) -> None:
        self.engine.allocate(_count_rows(self.example.inputs), self.metadata["capacity"])
        self.warm_up_shapes(self.example)
        self.step_costs = self.measure_step_costs(self.example)

    def warm_up_shapes(self, example: "Example") -> None:
        if registry.get_entry(self.engine.config.engine).needs_shape_bucketing(self.engine.config):
            list(self.generate_tokens(example, min(WARM_UP_STEPS, self.metadata["steps"])))

    def measure_step_costs(self, example: "Example") -> "StepCosts":
        """Warm up and time every step width, if the Config speculates on `example`."""
        from exporters.pipeline import decoding, speculation

        max_draft_length = min(self.engine.config.speculative_tokens, max(0, self.new_token_count - 2))
        if not max_draft_length or _count_rows(example.inputs) > 1:
            return {}
        if self.metadata["start_token"] is not None:
            self.engine.encode(decoding.move_padding(example.inputs))
        widths = speculation.get_step_widths(max_draft_length)
        return speculation.measure_step_costs(self.engine, widths, self.metadata["capacity"])

    def step(self) -> None:
        """Generate one request. A token counts once it has reached the host."""
        start_time = time.perf_counter()
        steps = self.generate_tokens(self.example, self.timed_token_count)
        self.generated_tokens = [next(steps)]
        first_token_time = time.perf_counter()
        self.generated_tokens += steps
        decode_seconds = time.perf_counter() - first_token_time
        self.series["ttft_ms"].append((first_token_time - start_time) * 1000)
        if later_count := self.timed_token_count - 1:
            row_count = len(self.generated_tokens[0]) * self.engine.config.instances
            self.series["token_ms"].append(decode_seconds / later_count * 1000)
            self.series["tokens_per_s"].append(row_count * later_count / decode_seconds)
            self.series["tokens_per_step"].append(later_count / getattr(self.decoder, "step_count", later_count))

    def check(self, tolerance: float, thorough: bool) -> tuple[Accuracy, str]:
        from benchmark.workloads.token_check import TokenCheck

        token_check = TokenCheck(self.engine.config, list(self.step_costs))
        token_check.add_free_run(self.example, self.generated_tokens)
        for example in self.examples if thorough else ():
            if "forced" in example.annotations:
                token_check.add_forced_run(example, self.engine, self.metadata)
        return token_check.get_result(tolerance)


class DatasetGenerate(Generate, DatasetWorkload[Generator]):
    """A timed request has as many tokens as the fp32 model's reply, so that every Config does the same work."""

    metadata: "DatasetGenerationReferenceMetadata"
    searches_reply = True

    def __init__(self, engine: Generator, reference: "Artifact[DatasetGenerationReferenceMetadata]") -> None:
        super().__init__(engine, reference)
        self.reply_lengths = dict(self.metadata["timed_batches"])
        self.bucket_indices = {self.sizes[index].length: index for index in self.indices_by_cost}
        self.indices_by_cost = list(self.reply_lengths)

    def set_up_batch(self, index: int, example: "Example") -> None:
        # A request needs a second token for `DECODE_METRICS`.
        self.example, self.timed_token_count = example, min(max(2, self.reply_lengths[index]), self.new_token_count)

    def prepare(self) -> None:
        """Warm up every bucket. The first request has the longest prompt, so that it reaches the peak memory."""
        self.example = self.examples.read_example(self.bucket_indices[max(self.bucket_indices)], LOGITS_KEY)
        super().prepare()
        config = self.engine.config
        for index in (
            self.bucket_indices.values() if registry.get_entry(config.engine).needs_shape_bucketing(config) else ()
        ):
            example = self.examples.read_example(index, LOGITS_KEY)
            self.warm_up_shapes(example)
            if self.metadata["start_token"] is not None:  # Each encoder length has its own decoder shapes.
                self.measure_step_costs(example)

    def check(self, tolerance: float, thorough: bool) -> tuple[Accuracy, str]:
        from benchmark.workloads.task_scores import TaskScores
        from exporters.data import predictions
        from exporters.data.transcription import transcribe_examples

        accuracy, mismatch = super().check(tolerance, thorough)
        if not thorough or accuracy.relative_error is None:
            return accuracy, mismatch
        scores = TaskScores(self.metadata)
        if (self.reference_directory / predictions.REFERENCE_ROWS_FILENAME).is_file():  # Only speech has transcripts.
            texts = transcribe_examples(self.reference_directory, self.engine, self.new_token_count)
            with predictions.open_reference_rows(self.reference_directory) as reference_rows:
                for text, reference in zip(texts, reference_rows, strict=True):
                    scores.add_row(reference.row, text, reference.prediction, reference.label)
        return replace(accuracy, **scores.compute_scores()), mismatch


def _count_rows(inputs: Arrays) -> int:
    return len(next(iter(inputs.values())))
