"""The capabilities and build steps of the TensorFlow engines."""

from dataclasses import dataclass
from pathlib import Path

from benchmark.core.config import FORWARD, Config
from benchmark.engines.entry import Bundler, Entry
from exporters.cache.store import BuildStep
from exporters.data.base import DataSource
from exporters.spec import ModelSpec
from exporters.steps import from_model

BUNDLER = Bundler("benchmark.engines.tensorflow.runtime:write_bundle", Path(__file__).with_name("session.py"))
BUILDER = "exporters.tensorflow.build:build_saved_model"


@dataclass(frozen=True)
class TensorFlowEntry(Entry):
    library: str = "tensorflow"
    preload: tuple[str, ...] = ("tensorflow",)
    extra: str = "tensorflow"

    def get_bundle_config(self, config: Config) -> Config | None:
        return super().get_bundle_config(config) if config.workload == FORWARD else None

    def needs_shape_bucketing(self, config: Config) -> bool:
        """The decode step is traced for each KV cache and prompt length, which must not happen under load."""
        return self.compiles or bool(config.request_rate and config.is_generation)

    def build_steps(self, config: Config, model: ModelSpec, calibration: DataSource) -> list[BuildStep]:
        precision = config.precision
        return [from_model(model, f"tensorflow_{precision}", BUILDER, precision, libraries=(self.library,))]


ENGINES = {
    "tensorflow": TensorFlowEntry(
        "benchmark.engines.tensorflow.runtime:TensorFlow",
        bundler=BUNDLER,
        generator="benchmark.engines.tensorflow.generator:TensorFlowGenerator",
    ),
    "tensorflow_xla": TensorFlowEntry(
        "benchmark.engines.tensorflow.runtime:Xla",
        compiles=True,
        generator="benchmark.engines.tensorflow.generator:XlaGenerator",
    ),
}
