"""Benchmark transformer models on several inference engines, and validate every output."""

import importlib
from typing import TYPE_CHECKING, Any

import exporters  # noqa: F401  Disables the libraries' telemetry before any of them is imported.
from benchmark.core.version import VERSION

if TYPE_CHECKING:
    from benchmark.analysis.compare.comparison import compare
    from benchmark.api.recommend import recommend
    from benchmark.api.run import run
    from benchmark.api.tune import tune
    from benchmark.core.errors import PlanWarning, UsageError
    from benchmark.deploy.plan.deployment import load_plan
    from benchmark.results.frame import load

__version__ = VERSION
__all__ = ["PlanWarning", "UsageError", "compare", "load", "load_plan", "recommend", "run", "tune"]

_MODULE_BY_EXPORT = {
    "PlanWarning": "core.errors",
    "UsageError": "core.errors",
    "compare": "analysis.compare.comparison",
    "load": "results.frame",
    "load_plan": "deploy.plan.deployment",
    "recommend": "api.recommend",
    "run": "api.run",
    "tune": "api.tune",
}


def __getattr__(name: str) -> Any:
    """Import the public `name` on first access, so that the command line starts without importing pandas."""
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'benchmark' has no attribute {name!r}")
    return getattr(importlib.import_module(f"benchmark.{_MODULE_BY_EXPORT[name]}"), name)
