"""One of this project's engines, run through the benchmark's own workload."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmark.engines import registry
from benchmark.execution.build.artifacts import ArtifactResolver
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.expand import expand_tasks
from benchmark.grid.options import build_sweep
from benchmark.workloads.generate import DatasetGenerate, Generate
from exporters import steps
from exporters.data.examples import Example
from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.rows import parse_row
from exporters.spec import DECODE
from perf.generation.runtime import Runtime


class OwnRuntime(Runtime):
    def __init__(self, options: Mapping[str, Any]) -> None:
        """Build and prepare the one cell of `options`, which are keywords of `benchmark.run`."""
        [task] = expand_tasks([build_sweep(options)])
        with WorkerManager() as workers:
            artifacts = ArtifactResolver(workers, lambda activity: print(f"      {activity}", flush=True))
            task = artifacts.resolve_defaults(task)
            model, [shape] = artifacts.get_model_spec(task), task.shapes
            reference = artifacts.get_reference(task, model, shape)
            pipeline = artifacts.get_artifact(steps.make_pipeline_step(replace(model, stage=DECODE)), task.sweep)
            prepared = artifacts.prepare_task(task, model, {shape: reference})
            artifacts.close()
        self.name = task.config.engine + (" with speculation" if task.config.speculative_tokens else "")
        self.artifact_bytes, self.tolerance = prepared.artifact.size_bytes, task.tolerance
        self.pipeline, self.end_tokens = Pipeline(pipeline.directory), reference.metadata["end_tokens"]
        self.workload = Generate(registry.open_engine(prepared.job), reference)
        self.workload.searches_reply = DatasetGenerate.searches_reply  # Only chats are timed with speculation.
        self.workload.prepare()
        self.workload.step()
        self.has_workload_cache = True

    def encode_chat(self, chat: Sequence[Mapping[str, str]]) -> list[int]:
        [window] = self.pipeline.encode_request(parse_row(chat)).windows
        return window.inputs["input_ids"].tolist()

    def start_request(self, prompt: Sequence[int], max_new_tokens: int, can_end: bool) -> Iterator[int]:
        """A chat gets a new KV cache, as in a bundle. Other requests reuse the workload's, as in the benchmark."""
        if can_end:
            self.workload.engine.allocate(1, len(prompt) + max_new_tokens)
            self.has_workload_cache = False
        else:
            self._restore_workload_cache()
        input_ids = np.array([prompt], np.int64)
        example = Example({"input_ids": input_ids, "attention_mask": np.ones_like(input_ids)})
        return self._generate_tokens(example, max_new_tokens)

    def describe_accuracy(self) -> str:
        self._restore_workload_cache()
        accuracy, mismatch = self.workload.check(self.tolerance, thorough=True)
        return f"MISMATCH: {mismatch}" if mismatch else f"KL {accuracy.kl_divergence:.4f}"

    def _generate_tokens(self, example: Example, max_new_tokens: int) -> Iterator[int]:
        for index, step_tokens in enumerate(self.workload.generate_tokens(example, max_new_tokens)):
            self.step_count = getattr(self.workload.decoder, "step_count", index)
            yield int(step_tokens[0])

    def _restore_workload_cache(self) -> None:
        if not self.has_workload_cache:
            self.workload.prepare()
            self.has_workload_cache = True
