"""`--cache_limit_gb`."""

import os
import shutil
from pathlib import Path

import benchmark
from exporters.cache.store import MANIFEST_FILENAME


def test_run_reports_cache_size_and_keeps_artifacts_of_current_run_and_plans(run_command, get_tiny_model):
    flags = ["-s", 8, "-t", 2, "-n", 1]
    _, _, stderr = run_command("-m", shutil.copytree(get_tiny_model("bert"), "first"), *flags)
    assert "The artifact cache onnx_models holds 0.0 GB, and --cache_limit_gb is 20" in stderr
    [choice] = benchmark.recommend("csv", plan="plan.yaml").itertuples()
    for manifest_path in Path("onnx_models").glob(f"*/*/{MANIFEST_FILENAME}"):
        os.utime(manifest_path, (1, 1))

    second_model = shutil.copytree(get_tiny_model("bert"), "second")
    _, _, stderr = run_command("-m", second_model, *flags, "-e", "torch", "--cache_limit_gb", 0)
    assert "least recently used" in stderr
    kept_paths = sorted(Path("onnx_models/first").glob("[!.]*"))
    assert [path.name.rpartition("_")[0] for path in kept_paths] == [
        "i1_description",
        "i1_fused_cpu",
        "i1_reference_1x8",
    ]
    assert kept_paths[1].name == Path(choice.artifact).parent.name
    assert len(list(Path("onnx_models/second").glob("[!.]*"))) == 3
