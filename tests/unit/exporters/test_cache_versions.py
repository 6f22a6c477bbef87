"""Library versions, which are part of a cache key."""

import base64
import hashlib
import os
from importlib import metadata

import pytest

from exporters.cache import package_hash, versions
from exporters.cache.versions import get_library_version


def test_get_library_version_finds_distribution_with_different_name(tmp_path, monkeypatch):
    """Several distributions, such as onnxruntime-openvino, provide the onnxruntime package."""
    (tmp_path / "runtime").mkdir()
    (tmp_path / "runtime" / "__init__.py").touch()
    dist_info = tmp_path / "runtime_openvino-1.2.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: runtime-openvino\nVersion: 1.2\n")
    (dist_info / "RECORD").write_text("runtime/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert get_library_version("runtime") == "1.2"
    assert get_library_version("no_such_library") == ""


def install_package(site_directory, source, is_editable=False):
    """Install version 1.0 of the package `modeling` as pip does: RECORD has each file's hash, and is written last."""
    (site_directory / "modeling").mkdir(parents=True)
    (site_directory / "modeling" / "__init__.py").write_text(source)
    os.utime(site_directory / "modeling" / "__init__.py", (1, 1))
    (dist_info := site_directory / "modeling-1.0.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: modeling\nVersion: 1.0\n")
    digest = base64.urlsafe_b64encode(hashlib.sha256(source.encode()).digest()).decode().rstrip("=")
    entry = "__editable__.modeling.pth,," if is_editable else f"modeling/__init__.py,sha256={digest},{len(source)}"
    (dist_info / "RECORD").write_text(f"{entry}\n{dist_info.name}/RECORD,,\n")
    os.utime(dist_info / "RECORD", (2, 2))
    return site_directory / "modeling" / "__init__.py"


def hash_installation(source_file):
    distribution = metadata.PathDistribution(source_file.parents[1] / "modeling-1.0.dist-info")
    return package_hash.hash_package(source_file.parent, distribution)


@pytest.mark.parametrize("is_editable", [False, True])
def test_package_hash_follows_content_and_not_version_or_location(tmp_path, is_editable):
    source_file = install_package(tmp_path / "first", "scale = 1", is_editable)
    original_hash = hash_installation(source_file)
    assert hash_installation(install_package(tmp_path / "same_wheel", "scale = 1")) == original_hash
    assert hash_installation(install_package(tmp_path / "rebuilt_wheel", "scale = 2")) != original_hash
    source_file.write_text("scale = 2")
    assert hash_installation(source_file) != original_hash
    source_file.write_text("scale = 1")
    assert hash_installation(source_file) == original_hash


def test_package_hash_reads_no_unmodified_file(tmp_path, monkeypatch):
    source_file = install_package(tmp_path, "scale = 1")
    monkeypatch.setattr(package_hash, "_hash_file", lambda path, _: pytest.fail(f"{path} was read"))
    assert len(hash_installation(source_file)) == 12


def test_cache_key_changes_after_library_is_edited_in_running_process(tmp_path, monkeypatch):
    source_file = install_package(tmp_path, "scale = 1")
    monkeypatch.syspath_prepend(tmp_path)
    original_key = versions.get_versions("modeling")
    source_file.write_text("scale = 2")
    versions.refresh_libraries()
    assert versions.get_versions("modeling") != original_key
