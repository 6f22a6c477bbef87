"""Engines that run a bundle's own runtime module and model, so that its evidence is timed through the bundle."""

import json
import runpy
from typing import Any

from benchmark.engines.base import Engine, Job, SessionGenerator
from exporters.spec import Arrays

SETTINGS_FILENAME = "bundle.json"
RUNTIME_FILENAME = "runtime.py"


class BundledEngine(Engine):
    """The timed call is the one that `Predictor` makes: it includes the copies to and from the device."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.session = _call_loader(job, "load")

    def bind(self, inputs: Arrays) -> None:
        self.inputs = inputs

    def run(self) -> None:
        self.results = self.session(self.inputs)

    def outputs(self) -> list[Any]:
        return [self.results[name] for name in self.job.output_names]


class BundledGenerator(SessionGenerator):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.session = _call_loader(job, "load_generator")


def _call_loader(job: Job, function_name: str) -> Any:
    assert job.bundle
    settings = json.loads((job.bundle / SETTINGS_FILENAME).read_bytes())
    return runpy.run_path(str(job.bundle / RUNTIME_FILENAME))[function_name](job.bundle, settings["engine"])
