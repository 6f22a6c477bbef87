"""Discovery of the engines, workloads and metrics that other packages register as entry points."""

from functools import cache
from importlib import metadata
from typing import Any

from benchmark.core.errors import UsageError, format_one_line


def load_plugins(group: str, base_class: type) -> dict[str, Any]:
    """Load the entry points of `benchmark.{group}`, and return them by name.

    Raise UsageError if one fails to load, or is neither an instance nor a subclass of `base_class`.
    """
    plugins = {}
    for entry_point in _find_entry_points().select(group=f"benchmark.{group}"):
        try:
            plugins[entry_point.name] = plugin = entry_point.load()
            if not issubclass(plugin if isinstance(plugin, type) else type(plugin), base_class):
                raise TypeError(f"expected an instance or a subclass of {base_class.__name__}")
        except Exception as error:
            remedy = f"fix it, or uninstall its package ({format_one_line(error)})"
            raise UsageError(f"the plug-in {entry_point.value} does not load: {remedy}") from error
    return plugins


@cache
def _find_entry_points() -> metadata.EntryPoints:
    entries = (entry for distribution in metadata.distributions() for entry in distribution.entry_points)
    return metadata.EntryPoints(entry for entry in entries if entry.group.startswith("benchmark."))
