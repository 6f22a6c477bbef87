"""The behavior of run_benchmark.sh with an unusable virtual environment."""

import os
import shutil
import subprocess

from tests.support.paths import ROOT


def test_launcher_exits_2_and_preserves_environment_when_python_is_not_executable(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for filename in ("run_benchmark.sh", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / filename, tmp_path)
    python = tmp_path / ".venv" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.write_text("not executable")
    environment = os.environ | {"PIP_NO_INDEX": "1"}
    result = subprocess.run(["bash", tmp_path / "run_benchmark.sh"], capture_output=True, text=True, env=environment)
    assert result.returncode == 2
    assert "may not execute" in result.stderr
    assert python.read_text() == "not executable"
