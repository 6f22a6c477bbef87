"""Cache artifacts of 0.5 MB that need no model, for the tests of pruning."""

import os
import time

from exporters.cache.store import MANIFEST_FILENAME, ArtifactCache, BuildStep

SECONDS_PER_DAY = 86_400


def write_stub_weights(output_directory):
    (output_directory / "weights").mkdir()
    (output_directory / "weights" / "data").write_bytes(bytes(500_000))
    return {}


def make_build_step(label):
    return BuildStep("model", label, {}, f"{__name__}:write_stub_weights", ())


def build_stub_artifact(cache_directory, label, unused_days=0):
    """Build an artifact that was last used `unused_days` ago, and return its directory."""
    artifact_directory = ArtifactCache(cache_directory).build_artifact(make_build_step(label), []).directory
    os.utime(artifact_directory / MANIFEST_FILENAME, (time.time() - unused_days * SECONDS_PER_DAY,) * 2)
    return artifact_directory
