"""The `doctor` command."""

import psutil
import pytest

from exporters.cache.store import ArtifactCache
from exporters.cache.usage import pin_plan_artifacts
from tests.support.stub_artifacts import build_stub_artifact, make_build_step


def test_prune_removes_only_artifacts_unused_for_specified_days(run_command, working_directory):
    stale_artifact = build_stub_artifact(working_directory, "stale", unused_days=9)
    recent_artifact = build_stub_artifact(working_directory, "recent", unused_days=2)
    reused_artifact = build_stub_artifact(working_directory, "reused", unused_days=9)
    ArtifactCache(working_directory).find_artifact(make_build_step("reused"))
    exit_code, stdout, _ = run_command("doctor", "--onnx_dir", working_directory, "--prune", 7)
    assert exit_code == 0
    assert not stale_artifact.exists()
    assert recent_artifact.exists()
    assert reused_artifact.exists()
    assert "removed 1 artifact (0.5 MB)" in stdout
    assert "2 artifacts (1.0 MB)" in stdout


@pytest.mark.parametrize("flags", ["--prune -1", "--prune nan", "--prune", "-e onnx", "--device_id -1"])
def test_doctor_usage_error_exits_2_with_one_line(run_command, flags):
    exit_code, stdout, stderr = run_command("doctor", *flags.split())
    assert exit_code == 2
    assert stdout == ""
    assert len(stderr.splitlines()) == 1


def test_doctor_prints_host_details_and_warnings(run_command, working_directory, monkeypatch):
    for name in ("onnxruntime_directml", "onnxruntime_migraphx"):
        dist_info = working_directory / "site" / f"{name}-1.0.dist-info"
        dist_info.mkdir(parents=True)
        (dist_info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(working_directory / "site")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: [80.0] * psutil.cpu_count())
    exit_code, stdout, _ = run_command("doctor", "-e", "triton")
    assert exit_code == 0
    for expected_text in (
        "cpu features:",
        "usable cores:",
        "NVIDIA GPUs:",
        "0 artifacts",
        "80% busy",
        "no-such-compiler is missing",
        "onnxruntime-directml and onnxruntime-migraphx overwrite",
    ):
        assert expected_text in stdout
    assert not (working_directory / "onnx_models").exists()


def test_prune_keeps_artifacts_of_missing_plan_until_they_are_released(run_command, working_directory):
    artifact, plan_path = build_stub_artifact(working_directory, "planned"), working_directory / "plan.yaml"
    plan_path.touch()
    pin_plan_artifacts(working_directory, plan_path, "saved", [artifact])
    prune_flags = ["doctor", "--onnx_dir", working_directory, "--prune", 0]
    assert "kept 1 artifact" in run_command(*prune_flags, "--release_missing_plans")[1]
    plan_path.unlink()
    assert f"{plan_path} was moved" in run_command(*prune_flags)[1]
    assert artifact.exists()
    run_command(*prune_flags, "--release_missing_plans")
    assert not artifact.exists()
