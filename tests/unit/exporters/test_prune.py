"""The removal of unused artifacts from the cache."""

import os
import time

from exporters.cache import prune, usage
from exporters.cache.store import MANIFEST_FILENAME, ArtifactCache, create_artifact_lock
from tests.support.stub_artifacts import SECONDS_PER_DAY, build_stub_artifact, make_build_step


def write_file(path, content="user data"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


def test_prune_removes_compile_caches_and_aborted_builds_but_not_locked_build(tmp_path):
    locked_artifact = build_stub_artifact(tmp_path, "locked")
    in_progress_file = write_file(locked_artifact.with_name(f".{locked_artifact.name}.partial") / "incomplete")
    aborted_file = write_file(tmp_path / "model" / ".export_0123456789ab.partial" / "incomplete")
    compiled_file = write_file(tmp_path / "compiled" / "inductor" / "ab" / "kernel.so")
    with create_artifact_lock(locked_artifact):
        removed_entries = prune.prune_cache(tmp_path, time.time() - SECONDS_PER_DAY)
        assert [entry.directory for entry in removed_entries] == [aborted_file.parent]
        prune.prune_cache(tmp_path, time.time() + 1)
    assert locked_artifact.exists()
    assert in_progress_file.exists()
    assert not aborted_file.exists()
    assert not compiled_file.exists()


def test_prune_preserves_user_files_and_symlink_targets(tmp_path):
    cache_directory = tmp_path / "cache"
    external_artifact = build_stub_artifact(tmp_path / "external", "external")
    cached_artifact = build_stub_artifact(cache_directory, "cached")
    manifest = (cached_artifact / MANIFEST_FILENAME).read_text()
    user_files = [
        write_file(cache_directory / "bert.onnx"),
        write_file(cache_directory / "model" / "notes" / MANIFEST_FILENAME, manifest),
        write_file(cache_directory / "model" / "backup_0123456789ab" / MANIFEST_FILENAME, "{}"),
        write_file(cache_directory / "compiled" / "user" / "a.out"),
        write_file(cached_artifact / "notes.txt"),
    ]
    (cache_directory / "linked").symlink_to(external_artifact.parent)
    (cache_directory / "model" / external_artifact.name).symlink_to(external_artifact)
    assert [entry.directory for entry in prune.prune_cache(cache_directory, time.time() + 1)] == [cached_artifact]
    for path in [*user_files, external_artifact / "weights" / "data"]:
        assert path.exists()
    assert not (cached_artifact / "weights" / "data").exists()


def test_prune_spares_what_active_run_uses(tmp_path):
    used_artifact, unused_artifact = (build_stub_artifact(tmp_path, label, unused_days=9) for label in ("a", "b"))
    compiled_file = write_file(tmp_path / "compiled" / "inductor" / "ab" / "kernel.so")
    os.utime(compiled_file, (1, 1))
    with usage.register_active_run(tmp_path):
        ArtifactCache(tmp_path).find_artifact(make_build_step("a"))
        assert [entry.directory for entry in prune.prune_cache(tmp_path, time.time() + 1)] == [unused_artifact]
    assert {entry.directory for entry in prune.prune_cache(tmp_path, time.time() + 1)} == {
        used_artifact,
        compiled_file.parents[1],
    }


def test_prune_spares_moved_plan_but_not_replaced_one(tmp_path):
    plan_path, artifacts = tmp_path / "plan.yaml", {}
    for name in ("moved", "replaced", "current"):
        artifacts[name] = build_stub_artifact(tmp_path, name, unused_days=9)
        with usage.release_replaced_plan(tmp_path, plan_path):
            plan_path.write_text(name)
        usage.pin_plan_artifacts(tmp_path, plan_path, "saved", [artifacts[name]])
        if name == "moved":
            plan_path.rename(tmp_path / "production.yaml")
    assert [entry.directory for entry in prune.prune_cache(tmp_path, time.time())] == [artifacts["replaced"]]
