"""The deployment that `benchmark.load_plan` returns for results of `--generate`."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from benchmark.core.errors import UsageError
from benchmark.deploy.plan.input_validation import find_nearest_route, get_array_shapes, validate_inputs
from benchmark.deploy.plan.reader import PlanChoice
from benchmark.deploy.plan.settings_scope import EngineSettingsScope
from benchmark.engines.base import Generator
from benchmark.execution.build.artifacts import PreparedTask
from benchmark.workloads.generate import Generate
from exporters.pipeline import decoding
from exporters.spec import Arrays, ModelInfo


class GenerationRoute:
    """One planned shape, with a dedicated engine and KV cache."""

    def __init__(
        self, choice: PlanChoice, engine: Generator, settings: EngineSettingsScope, prepared: PreparedTask
    ) -> None:
        self.choice, self.settings = choice, settings
        self.workload = Generate(engine, prepared.references[choice.shape])
        self.example: Arrays = self.workload.example.inputs
        self.cache_shape = choice.shape.batch_size, self.workload.metadata["capacity"]
        with settings.apply_values():
            self.workload.prepare()
            self.workload.step()
            self.relative_error = choice.check_outputs(self.workload)

    def __call__(self, inputs: Arrays, token_count: int) -> list[list[int]]:
        engine, metadata = self.workload.engine, self.workload.metadata
        batch_size, capacity = decoding.get_cache_shape(inputs, metadata["start_token"], token_count)
        with self.settings.apply_values():
            if batch_size != self.cache_shape[0] or capacity > self.cache_shape[1]:
                self.cache_shape = batch_size, max(capacity, self.cache_shape[1])
                engine.allocate(*self.cache_shape)
            decoder = self.workload.create_decoder(inputs, token_count, searches_reply=True)
            steps = self.workload.generate_loop(
                decoder, inputs, metadata["start_token"], token_count, metadata["first_tokens"]
            )
            return decoding.collect_until_eos(steps, metadata["end_tokens"])


class GenerationDeployment:
    """A loaded generation plan. Call it with a tokenizer's output to get each row's new tokens, up to its end token."""

    def __init__(self, routes: Sequence[GenerationRoute], info: ModelInfo) -> None:
        self.routes, self._info = list(routes), info
        self.input_names = list(routes[0].example)
        self._lock = threading.Lock()

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, *, max_new_tokens: int | None = None, **keyword_inputs: Any
    ) -> list[list[int]]:
        arrays = validate_inputs(inputs, keyword_inputs, self.routes[0].example, self._info)
        route = find_nearest_route(self.routes, get_array_shapes(arrays))
        token_count = route.workload.new_token_count if max_new_tokens is None else max_new_tokens
        _, capacity = decoding.get_cache_shape(arrays, route.workload.metadata["start_token"], 0)
        if not isinstance(token_count, int) or not 0 < token_count <= self._info.most_positions - capacity:
            raise UsageError(
                f"max_new_tokens is {token_count!r}: after this prompt, "
                f"expected 1 to {self._info.most_positions - capacity}"
            )
        if "attention_mask" in arrays and not arrays["attention_mask"].any(1).all():
            raise UsageError("a row has no tokens: its attention_mask is all zeros")
        with self._lock:
            return route(arrays, token_count)
