"""The registry of built-in and plug-in engines."""

import pkgutil
from dataclasses import dataclass, replace
from typing import cast

from benchmark.core.errors import UsageError, format_suggestion
from benchmark.core.options import Options, option
from benchmark.core.plugins import load_plugins
from benchmark.core.sweep import ENGINE
from benchmark.engines.base import Engine, Generator, Job
from benchmark.engines.bundled import BundledEngine, BundledGenerator
from benchmark.engines.entry import Entry
from benchmark.engines.onnxruntime import entry as onnxruntime
from benchmark.engines.openvino import entry as openvino
from benchmark.engines.pytorch import entry as pytorch
from benchmark.engines.tensorflow import entry as tensorflow
from benchmark.engines.tensorrt import entry as tensorrt
from benchmark.engines.triton import entry as triton

BUILT_IN_ENGINES = {
    **onnxruntime.ENGINES,
    **pytorch.ENGINES,
    **tensorflow.ENGINES,
    **openvino.ENGINES,
    **tensorrt.ENGINES,
    **triton.ENGINES,
}


@dataclass(frozen=True)
class EngineSelection(Options):
    engines: tuple[str, ...] = option(
        ENGINE, str, ("onnxruntime",), f"{', '.join(BUILT_IN_ENGINES)}, or all", short="-e", metavar="ENGINE"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_frozen_field("engines", tuple(dict.fromkeys(name.lower() for name in self.engines)))

    def get_engine_names(self) -> list[str]:
        """Return the selected engine names without duplicates, with `all` expanded."""
        names = (name for selected in self.engines for name in (get_entries() if selected == "all" else [selected]))
        return list(dict.fromkeys(names))


def get_entries() -> dict[str, Entry]:
    """Return every engine's `Entry` by name. A plug-in cannot replace a built-in engine."""
    return BUILT_IN_ENGINES | {
        name: plugin_entry
        for name, plugin_entry in load_plugins("engines", Entry).items()
        if name not in BUILT_IN_ENGINES
    }


def get_entry(name: str) -> Entry:
    if (engine_entry := BUILT_IN_ENGINES.get(name) or get_entries().get(name)) is None:
        raise UsageError(
            f"--engines takes {', '.join(get_entries())} or all, not {name}{format_suggestion(name, get_entries())}"
        )
    return engine_entry


def load_engine_class(name: str, generates: bool = False) -> type[Engine | Generator]:
    """Import and return the class of engine `name`, or its `Generator` if `generates`. This imports its framework."""
    return pkgutil.resolve_name(get_entry(name).generator if generates else get_entry(name).target)


def open_engine(job: Job) -> Engine | Generator:
    """Construct the engine for `job`, and delegate each of `job.parts` to its own engine."""
    if job.bundle:
        return BundledGenerator(job) if job.config.is_generation else BundledEngine(job)
    engine = load_engine_class(job.config.engine, job.config.is_generation)(job)
    if job.parts:  # Only a forward pass has parts.
        parts = {part.config.component: cast(Engine, open_engine(replace(part, serving=True))) for part in job.parts}
        cast(Engine, engine).delegate_parts(parts)
    return engine
