"""The `--baseline_python` environment, which runs this project's code with its own library versions."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from benchmark.core.errors import UsageError
from benchmark.execution.workers.failures import WorkerError
from benchmark.execution.workers.manager import WorkerManager
from benchmark.measure import host
from exporters.cache.versions import BUILD_LIBRARIES, get_library_version, hash_library

DESCRIBE_TIMEOUT_SECONDS = 120
UNRECORDED_LIBRARIES = ("tokenizers", "peft", "sentence-transformers")
"""The libraries that cache keys cover, besides BUILD_LIBRARIES."""


@dataclass(frozen=True)
class BaselineEnvironment:
    python: Path
    versions: dict[str, str]
    engine_versions: dict[str, str]
    """Keyed by library name."""
    library_hashes: tuple[str, ...] = ()

    @classmethod
    def from_current_process(cls, python: Path, libraries: Iterable[str]) -> "BaselineEnvironment":
        engine_versions = {name: get_library_version(name) for name in libraries}
        library_hashes = tuple(map(hash_library, (*BUILD_LIBRARIES, *UNRECORDED_LIBRARIES)))
        return cls(python, host.get_versions(), engine_versions, library_hashes)

    @property
    def id(self) -> str:
        """A hash that separates this environment's artifacts, even from those of a build with the same version."""
        identity = [str(self.python), self.versions, self.engine_versions, self.library_hashes]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def open_baseline_environment(executable: str, workers: WorkerManager, libraries: list[str]) -> BaselineEnvironment:
    """Register `executable` as the baseline interpreter of `workers`, and read its library versions."""
    if not (executable_path := shutil.which(executable)):
        raise UsageError(
            f"--baseline_python {executable} is not an executable: pass an environment's Python interpreter"
        )
    python = Path(executable_path).absolute()  # Not resolved: the symlink's path selects the virtual environment.
    try:
        with workers.add_baseline(str(python)).open_worker((), DESCRIBE_TIMEOUT_SECONDS) as worker:
            return worker.call_function(BaselineEnvironment.from_current_process, python, libraries)
    except (WorkerError, OSError, ImportError) as error:
        hint = "it needs this project's dependencies, and the same minor version of Python. --verbose shows why"
        raise UsageError(f"--baseline_python {executable} cannot run a worker: {hint}") from error
