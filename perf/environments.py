"""Python environments for testing regression detection: a copy of this one, optionally with a slowdown."""

import site
import sysconfig
import venv
from pathlib import Path

SLOWDOWN_SOURCE = """
import importlib.abc, importlib.util, sys, time

def add_slowdown(run):
    def run_with_slowdown(*arguments, **keywords):
        start = time.perf_counter()
        result = run(*arguments, **keywords)
        deadline = start + (time.perf_counter() - start) * {factor}
        while time.perf_counter() < deadline:
            sum(range(100))
        return result
    return run_with_slowdown

class SlowdownFinder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "onnxruntime":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute_module = spec.loader.exec_module
        def execute_and_patch(module):
            execute_module(module)
            session = module.InferenceSession
            session.run_with_iobinding = add_slowdown(session.run_with_iobinding)
        spec.loader.exec_module = execute_and_patch
        return spec

sys.meta_path.insert(0, SlowdownFinder())
"""


def create_twin_environment(directory: Path, slower_by: float = 0, startup: str = "") -> Path:
    """Create a venv that shares this environment's libraries and runs `startup` at startup. Return its interpreter.

    With `slower_by`, each ONNX Runtime call busy-waits for that fraction of its latency.
    """
    venv.create(directory, clear=True, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": str(directory)}))
    (site_packages / "twin_startup.py").write_text(
        startup + (SLOWDOWN_SOURCE.format(factor=1 + slower_by) if slower_by else "")
    )
    site_lines = "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    (site_packages / "twin.pth").write_text(f"{site_lines}import twin_startup\n")
    return directory / "bin" / "python"
