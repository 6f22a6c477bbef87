"""`ArtifactCache`: integrity checks, atomic builds and locking."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from exporters.cache.store import ArtifactCache, BuildStep

BUILDER_THREAD_IDS = []
BUILD_STEP = BuildStep("org/name", "example", {}, f"{__name__}:write_artifact", ())


def write_artifact(output_directory, should_fail=False):
    BUILDER_THREAD_IDS.append(threading.get_ident())
    (output_directory / "data").write_bytes(b"0123456789")
    if should_fail:
        raise OSError("disk full")
    return {"file": "data"}


@pytest.mark.parametrize("corruption", [b"01234", b"01234X6789", None, "manifest", "metadata"])
def test_find_artifact_returns_none_when_artifact_is_corrupt(tmp_path, corruption):
    cache = ArtifactCache(tmp_path)
    artifact_path = cache.build_artifact(BUILD_STEP, []).path
    manifest_path = artifact_path.parent / "manifest.json"
    os.utime(artifact_path, (1, 1))  # As after a copy: a different mtime and the same bytes.
    assert cache.find_artifact(BUILD_STEP).path == artifact_path

    if corruption == "manifest":
        manifest_path.write_text("{")
    elif corruption == "metadata":
        manifest_path.write_text(manifest_path.read_text().replace('"file": "data"', '"file": "date"'))
    elif corruption is None:
        artifact_path.unlink()
    else:
        artifact_path.write_bytes(corruption)
    assert cache.find_artifact(BUILD_STEP) is None
    assert cache.build_artifact(BUILD_STEP, []).path.read_bytes() == b"0123456789"


def test_build_artifact_keeps_previous_artifact_when_builder_fails(tmp_path):
    cache = ArtifactCache(tmp_path)
    previous_artifact = cache.build_artifact(BUILD_STEP, [])
    with pytest.raises(OSError, match="disk full"):
        cache.build_artifact(replace(BUILD_STEP, arguments=(True,)), [], overwrite=True)
    assert cache.find_artifact(BUILD_STEP) == previous_artifact
    assert not list(tmp_path.glob("*/*.partial"))


def test_build_artifact_calls_builder_once_for_concurrent_callers(tmp_path):
    BUILDER_THREAD_IDS.clear()
    with ThreadPoolExecutor(8) as pool:
        paths = set(pool.map(lambda _: ArtifactCache(tmp_path).build_artifact(BUILD_STEP, []).path, range(8)))
    assert len(paths) == 1
    assert len(BUILDER_THREAD_IDS) == 1
