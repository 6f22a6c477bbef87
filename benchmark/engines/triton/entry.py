"""Triton's options and capabilities."""

from dataclasses import dataclass, replace
from typing import Any

from benchmark.core.config import Config
from benchmark.core.errors import UsageError
from benchmark.core.options import Options, option
from benchmark.core.sweep import ENGINE, Sweep
from benchmark.engines.entry import GraphExport
from benchmark.engines.onnxruntime import entry as backend
from benchmark.engines.onnxruntime.graph_entry import GraphEntry, GraphOptions
from exporters.spec import Device


@dataclass(frozen=True)
class ServerOptions(Options):
    # fmt: off
    triton_url: str | None = option(ENGINE, str, None, "the Triton server that -e triton calls", metavar="URL")
    triton_repository: str | None = option(ENGINE, str, None,
        "write each ONNX artifact to this directory, for a Triton server to load", metavar="DIR")
    # fmt: on

    def check_conflicts(self, sweep: Sweep, is_applicable: bool) -> None:
        is_selected = "triton" in sweep.get_non_default_values().get("engines", ())
        if is_selected and not self.triton_url and any(sweep.grid.batch_sizes):
            raise UsageError("-e triton needs --triton_url")


class TritonEntry(GraphEntry):
    def expand_configs(self, config: Config, sweep: Sweep) -> list[Config]:
        if config.device != Device.CPU:  # Refers to the server's GPU, regardless of this host's devices.
            config = sweep.compute.assign_device(config, Device.CUDA)
        return super().expand_configs(
            replace(config, triton_url=sweep.get_options(ServerOptions).triton_url or ""), sweep
        )

    def get_exports(self, sweep: Sweep) -> list[GraphExport]:
        repository_directory = sweep.get_options(ServerOptions).triton_repository
        return [GraphExport(MODEL_WRITER, repository_directory, "--triton_repository")] if repository_directory else []

    def get_missing_requirement(self, config: Config) -> str:
        return super().get_missing_requirement(config) or (
            "" if config.triton_url else "no server URL is set: pass --triton_url"
        )

    def to_cpu_config(self, config: Config) -> Config:
        return backend.ENGINES[backend.NAME].to_cpu_config(replace(config, engine=backend.NAME, triton_url=""))

    def is_precision_emulated(self, config: Config) -> bool:
        return False

    def get_probe_targets(self) -> dict[str, dict[str, Any]]:
        return {"server": {}}


MODEL_WRITER = "benchmark.engines.triton.repository:write_model"
TARGET = "benchmark.engines.triton.runtime:Triton"
ENGINES = {"triton": TritonEntry(TARGET, "tritonclient", options=(GraphOptions, ServerOptions), extra="triton")}
