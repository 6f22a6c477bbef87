"""LRU eviction from the artifact cache."""

import os

from exporters.cache import eviction, usage
from exporters.cache.store import MANIFEST_FILENAME, ArtifactCache, BuildStep


def write_weights(output_directory):
    (output_directory / "weights").write_bytes(bytes(10**6))


def create_artifact(cache_root, label, last_use_time=None):
    """Build an artifact of slightly more than 1 MB and return its directory."""
    step = BuildStep("model", label, {}, "benchmark.engines.compile_cache:populate_directory", (write_weights,))
    directory = ArtifactCache(cache_root).build_artifact(step, []).directory
    if last_use_time:
        os.utime(directory / MANIFEST_FILENAME, (last_use_time, last_use_time))
    return directory


def test_trim_cache_evicts_in_lru_order_and_skips_artifacts_in_use(tmp_path):
    cache_root, plan_path = tmp_path / "cache", tmp_path / "plan.yaml"
    pinned, oldest, second_oldest, newest = (
        create_artifact(cache_root, label, last_use_time) for last_use_time, label in enumerate("abcd", 1)
    )
    plan_path.touch()
    usage.pin_plan_artifacts(cache_root, plan_path, "saved", [pinned])
    _, evicted = eviction.trim_cache(cache_root, 2.5e6)
    assert [entry.directory for entry in evicted] == [oldest, second_oldest]

    with usage.register_active_run(cache_root):
        active = create_artifact(cache_root, "e")
        (cache_root / usage.RUNS_DIRECTORY / "0-killed").touch()
        _, evicted = eviction.trim_cache(cache_root, 0)
        assert [entry.directory for entry in evicted] == [newest]

    plan_path.unlink()
    for pin_file in usage.find_missing_plans(cache_root):
        pin_file.unlink()
    remaining_bytes, _ = eviction.trim_cache(cache_root, 0)
    assert remaining_bytes == 0
    assert not pinned.exists()
    assert not active.exists()
    assert list((cache_root / usage.RUNS_DIRECTORY).iterdir()) == []
