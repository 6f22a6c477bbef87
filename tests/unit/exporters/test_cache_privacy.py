"""Artifacts that derive from a user's rows are private to that user."""

import os
import stat
from dataclasses import replace

import pytest

from exporters import steps
from exporters.cache import privacy, prune
from exporters.cache.store import MANIFEST_FILENAME, ArtifactCache, BuildStep
from exporters.data.built_in import CALIBRATION
from exporters.data.dataset import Dataset
from exporters.onnx.steps import graph_steps
from exporters.spec import GraphSpec, ModelSpec

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")


def write_examples(output_directory, metadata):
    (output_directory / "examples.bin").write_text("a user's text")
    return metadata | {"mode_while_building": get_mode(output_directory)}


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def make_step(label="data_8", reads_user_data=True, **metadata):
    return BuildStep("model", label, {}, f"{__name__}:write_examples", (metadata,), reads_user_data=reads_user_data)


@pytest.fixture(autouse=True)
def permissive_umask():
    previous_umask = os.umask(0o002)
    yield
    os.umask(previous_umask)


def test_step_is_private_only_if_it_depends_on_user_rows():
    model, graph = ModelSpec("org/name", "directory", "revision"), GraphSpec(precision="int8")
    dataset = Dataset("rows.csv", "0123456789ab")
    assert steps.make_calibration_step(model, dataset).is_private
    assert [step.is_private for step in graph_steps(model, graph, dataset)] == [False, False, True]
    assert not any(step.is_private for step in graph_steps(model, graph, CALIBRATION))


def test_private_artifact_is_inaccessible_to_others_from_its_creation(tmp_path):
    artifact = ArtifactCache(tmp_path).build_artifact(make_step(), [])
    assert artifact.metadata["mode_while_building"] == 0o700
    assert get_mode(artifact.directory) == 0o700
    assert {get_mode(file) for file in artifact.directory.iterdir()} == {0o600}
    public_artifact = ArtifactCache(tmp_path).build_artifact(make_step(reads_user_data=False), [])
    assert get_mode(public_artifact.directory) == 0o775


def test_second_user_builds_separate_copy_and_finds_one_that_was_handed_over(tmp_path, monkeypatch):
    cache, step = ArtifactCache(tmp_path), make_step()
    first_directory = cache.build_artifact(step, []).directory
    monkeypatch.setattr(privacy, "get_user_id", lambda: 54321)
    assert cache.find_artifact(step).directory == first_directory
    assert cache.build_artifact(step, []).directory != first_directory


def test_manifest_does_not_contain_key(tmp_path):
    artifact = ArtifactCache(tmp_path).build_artifact(replace(make_step(), key={"bearer": "CANARY"}), [])
    assert "CANARY" not in (artifact.directory / MANIFEST_FILENAME).read_text()


@pytest.mark.parametrize(
    ("label", "metadata", "expected_mode"),
    [
        ("i2_data_8", {"rows": 3}, 0o600),
        ("i2_generate_1", {"rows": 3}, 0o600),
        ("i2_calibration", {}, 0o600),
        ("i2_generate_1", {}, 0o664),
        ("i2_calibration", {"shape": [4, 64]}, 0o664),
    ],
)
def test_legacy_artifact_is_restricted_only_if_it_has_user_rows(tmp_path, label, metadata, expected_mode):
    artifact = ArtifactCache(tmp_path).build_artifact(make_step(label, reads_user_data=False, **metadata), [])
    prune.restrict_legacy_artifacts(tmp_path)
    assert get_mode(artifact.directory / "examples.bin") == expected_mode
