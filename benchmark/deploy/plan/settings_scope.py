"""Isolation of the process-wide settings that engines change from the program that loads a plan."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from benchmark.core.config import Config
from benchmark.engines import registry
from benchmark.engines.process_settings import ProcessSetting


class EngineSettingsScope:
    """The process-wide setting values of some engines. They apply only inside `capture_changes` and `apply_values`."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self.engines = [(registry.load_engine_class(config.engine), config) for config in configs]
        self.values: list[tuple[ProcessSetting, Any]] = []

    @contextlib.contextmanager
    def capture_changes(self) -> Iterator[None]:
        """Save the values that the engines set while they load inside this context, then restore the originals."""
        original_environment = dict(os.environ)
        settings = [setting for engine, config in self.engines for setting in engine.get_process_settings(config)]
        original_values = [(setting, setting.get()) for setting in settings]
        try:
            with self.apply_values():
                yield
        finally:
            changed_names = [name for name, value in os.environ.items() if original_environment.get(name) != value]
            original_values += [
                (ProcessSetting.from_environment_variable(name), original_environment.get(name))
                for name in changed_names
            ]
            self.values = [(setting, setting.get()) for setting, _ in original_values]
            _swap_values(original_values)

    @contextlib.contextmanager
    def apply_values(self) -> Iterator[None]:
        """Apply the captured values and enter each engine's scope. Restore the previous values on exit."""
        with contextlib.ExitStack() as stack:
            stack.callback(_swap_values, _swap_values(self.values))
            for engine, _ in self.engines:
                stack.enter_context(engine.create_scope())
            yield


def _swap_values(values: list[tuple[ProcessSetting, Any]]) -> list[tuple[ProcessSetting, Any]]:
    """Apply the `values` that differ from the current ones, and return the previous values of those settings."""
    changes = [(setting, previous, value) for setting, value in values if (previous := setting.get()) != value]
    for setting, _, value in changes:
        setting.set(value)
    return [(setting, previous) for setting, previous, _ in changes]
