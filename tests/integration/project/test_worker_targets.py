"""The `module:attribute` strings that workers resolve, which neither mypy nor import-linter checks."""

import pkgutil
import re
import sys

from exporters.steps import TORCH_PRELOAD
from tests.support.paths import ROOT
from tests.support.source_trees import collect_string_literals

TARGET_PATTERN = re.compile(r"(benchmark|exporters)\.\S+:\w+")


def is_target_callable(target):
    """Resolve `target` in a worker. A TensorRT target imports the fake tensorrt and cuda packages."""
    if ".tensorrt." in target:
        sys.path.insert(0, str(ROOT / "tests/support/fake_tensorrt"))
        for module_name in [name for name in sys.modules if name.split(".")[0] == "cuda"]:
            del sys.modules[module_name]
    return callable(pkgutil.resolve_name(target))


def test_every_worker_target_resolves_to_a_callable(workers):
    literals = set().union(*collect_string_literals().values())
    targets = sorted(filter(TARGET_PATTERN.fullmatch, literals))
    assert targets
    with workers.open_worker(TORCH_PRELOAD, 120) as worker:
        assert [target for target in targets if worker.call_function(is_target_callable, target)] == targets
