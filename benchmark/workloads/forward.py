"""The default workload: one forward pass."""

from typing import TYPE_CHECKING

from benchmark.engines.base import Engine
from benchmark.results.row import Accuracy
from benchmark.workloads.base import Workload
from exporters.cache.store import Artifact

if TYPE_CHECKING:
    from exporters.cache.metadata import ForwardReferenceMetadata


class Forward(Workload[Engine]):
    def __init__(self, engine: Engine, reference: "Artifact[ForwardReferenceMetadata]") -> None:
        # Import lazily, so that `--help` does not import NumPy.
        from benchmark.workloads.output_check import OutputCheck
        from exporters.data import examples

        super().__init__(engine, reference)
        self.timed_example, *self.other_examples = examples.load_examples(reference.directory)
        if engine.job.has_switch("no_attention_mask"):
            self.other_examples = [example for example in self.other_examples if not example.is_padded]
        self.output_check = OutputCheck(reference.metadata["vocabulary"], engine.job)

    def prepare(self) -> None:
        self.engine.bind(self.timed_example.inputs)

    def step(self) -> None:
        self.engine.run()

    def check(self, tolerance: float, thorough: bool) -> tuple[Accuracy, str]:
        self.output_check.add_outputs(self.timed_example, self.engine.get_named_outputs())
        # One batch of a small output can exceed the tolerance by chance, so confirm a mismatch on all examples.
        if thorough or self.output_check.get_result(tolerance)[1]:
            for example in self.other_examples:
                self.output_check.add_outputs(example, self.engine.run_inference(example.inputs))
        return self.output_check.get_result(tolerance)
