"""Argument handling of run_benchmark.sh and run_tests.sh, with scripts/setup.sh replaced by a stub."""

import shutil
import subprocess

import pytest

from tests.support.paths import ROOT

RUFF_CHECKS = ["-m ruff check .", "-m ruff format --check ."]
CONCURRENT_CHECKS = ["lock.sh --check", "-m mypy", "lint-imports"]
PYTEST_COMMAND = "-m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder"
COVERAGE_COMMAND = "-m pytest --cov --numprocesses 2 --dist loadfile --no-loadscope-reorder"


def write_script(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{source}\n")
    path.chmod(0o755)


def run_script_copy(script_name, arguments, directory):
    """Copy the script to `directory`, run it there, and return its stdout."""
    command = ["bash", shutil.copy(ROOT / script_name, directory), *arguments.split()]
    return subprocess.check_output(command, cwd=directory, text=True)


@pytest.mark.parametrize(
    ("arguments", "expected_extras"),
    [
        ("", ""),
        ("-m sentence-transformers/all-MiniLM-L6-v2 -e onnxruntime torch", ""),
        ("-e TensorFlow_XLA", "tensorflow"),
        ("--model_source=tf", "tensorflow"),
        ("-e all", "tensorflow,openvino"),
        ("tune -m gpt2", "openvino"),
        ("--cluster tcp://scheduler --triton_url server", "cluster,triton"),
        ("--provider tensorrt", ""),
        ("sweep nightly.toml", "openvino"),
    ],
)
def test_run_benchmark_installs_only_required_extras(tmp_path, arguments, expected_extras):
    write_script(tmp_path / "scripts/setup.sh", 'ensure_environment() { echo "$1"; }\npython=true')
    (tmp_path / "nightly.toml").write_text('# Not tensorflow yet.\nengines = ["torch","openvino"]\n')
    assert run_script_copy("run_benchmark.sh", arguments, tmp_path).strip() == expected_extras


@pytest.mark.parametrize(
    ("arguments", "expected_commands"),
    [
        ("", [*RUFF_CHECKS, PYTEST_COMMAND, *CONCURRENT_CHECKS]),
        ("--coverage", [*RUFF_CHECKS, COVERAGE_COMMAND, *CONCURRENT_CHECKS]),
        ("--slow", ["install_triton.sh", *RUFF_CHECKS, f"{PYTEST_COMMAND} --slow", *CONCURRENT_CHECKS]),
        ("--ignore tests/gpu", [*RUFF_CHECKS, f"{PYTEST_COMMAND} --ignore tests/gpu", *CONCURRENT_CHECKS]),
        ("tests/unit", [f"{PYTEST_COMMAND} tests/unit"]),
        ("--coverage ./tests/unit/test_a.py::test_b", [f"{COVERAGE_COMMAND} ./tests/unit/test_a.py::test_b"]),
    ],
)
def test_run_tests_runs_static_checks_only_without_test_paths(tmp_path, arguments, expected_commands):
    write_script(tmp_path / "scripts/setup.sh", "ensure_environment() { :; }\nroot=$PWD\npython=echo")
    for script_path in ("scripts/lock.sh", ".venv/bin/lint-imports", "tests/support/install_triton.sh"):
        write_script(tmp_path / script_path, 'echo "${0##*/}" "$@"')
    assert run_script_copy("run_tests.sh", arguments, tmp_path).splitlines() == expected_commands


@pytest.mark.parametrize("failing_command", ["ruff", "lock.sh", "mypy", "lint-imports", "pytest"])
def test_run_tests_exits_with_code_of_failing_command(tmp_path, failing_command):
    write_script(tmp_path / "scripts/setup.sh", "ensure_environment() { :; }\nroot=$PWD\npython=./python")
    for script_path in ("scripts/lock.sh", ".venv/bin/lint-imports", "python"):
        write_script(tmp_path / script_path, f'case "$0 $*" in *{failing_command}*) echo failure; exit 7 ;; esac')
    with pytest.raises(subprocess.CalledProcessError) as error:
        run_script_copy("run_tests.sh", "", tmp_path)
    assert error.value.returncode == 7
    assert error.value.output == "failure\n"
