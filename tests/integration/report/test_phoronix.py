"""The Phoronix Test Suite profile in examples/phoronix."""

import os
import shlex
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

import benchmark
from tests.support.paths import ROOT

PROFILE_DIRECTORY = ROOT / "examples" / "phoronix"


def test_phoronix_format_matches_profile_template_for_requested_batch_size(run_command, get_tiny_model, onnx_dir):
    flags = ["-e", "torch", "-b", 3, "-s", 8, "-t", 5, "--onnx_dir", onnx_dir, "--format", "phoronix"]
    exit_code, stdout, _ = run_command("-m", get_tiny_model("bert"), *flags)
    [row] = benchmark.load("csv", samples=True).itertuples()
    rates = 1000 / np.array(row.samples_ms)
    template = ElementTree.parse(PROFILE_DIRECTORY / "results-definition.xml").findtext("ResultsParser/OutputTemplate")
    keys, values = zip(*(line.split(": ") for line in stdout.splitlines()[1:]))
    assert exit_code == 0
    assert row.batch_size == 3
    assert list(keys) == [line.split(": ")[0] for line in template.splitlines()]
    assert [*map(float, values)] == pytest.approx([rates.max(), rates.mean(), rates.min(), rates.std()], rel=1e-5)


def test_profile_builds_valid_command_for_every_menu_entry(run_command, working_directory):
    """run_benchmark.sh is a stub that prints its arguments."""
    clone_directory, log_path = working_directory / "my clone", working_directory / "log"
    clone_directory.mkdir()
    (clone_directory / "run_benchmark.sh").write_text('#!/bin/sh\necho "$@"\n')
    (clone_directory / "run_benchmark.sh").chmod(0o755)
    variables = {"HOME": str(working_directory), "BENCHMARK_CLONE": str(clone_directory), "LOG_FILE": str(log_path)}
    environment = os.environ | variables
    subprocess.run(["sh", PROFILE_DIRECTORY / "install.sh"], env=environment, check=True)
    options = ElementTree.parse(PROFILE_DIRECTORY / "test-definition.xml").iter("Option")
    menus = [[value.text for value in option.iter("Value")] for option in options]
    assert {"microsoft/resnet-50", "microsoft/resnet-152"} <= set(menus[2])
    for index in range(max(map(len, menus))):
        device, engine, model_name, batch_size = arguments = [menu[index % len(menu)] for menu in menus]
        subprocess.run([working_directory / "transformer-inference", *arguments], env=environment, check=True)
        exit_code, stdout, _ = run_command(*shlex.split(log_path.read_text()), "--dry_run")
        fields = stdout.split()
        assert exit_code == 0
        assert fields[0] == model_name
        assert fields[1] == engine
        assert fields[-1] == f"{batch_size}x128"
        assert ("cpu" if {"cuda", "mps", "coreml"}.isdisjoint(fields) else "cuda") == device
    assert (working_directory / "install-exit-status").read_text() == "0\n"
    assert (working_directory / "test-exit-status").read_text() == "0\n"
