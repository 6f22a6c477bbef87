"""Cleanup after a process that was killed while it wrote a bundle."""

import shutil

from benchmark.deploy.bundle.replacement import BACKUP_DIRECTORY_NAME, open_staging_directory


def test_staging_directory_of_killed_process_is_removed_and_previous_bundle_is_restored(tmp_path):
    destination = tmp_path / "out"
    with open_staging_directory(destination) as staging_directory:
        (staging_directory / BACKUP_DIRECTORY_NAME / "out").mkdir(parents=True)
        (staging_directory / BACKUP_DIRECTORY_NAME / "out" / "bundle.json").write_text("previous")
        # A copy has the files that a kill between the two renames leaves, and no process holds its lock.
        shutil.copytree(staging_directory, tmp_path / ".out.killed.bundling")
        shutil.rmtree(staging_directory / BACKUP_DIRECTORY_NAME)
    with open_staging_directory(destination):
        assert (destination / "bundle.json").read_text() == "previous"
    assert list(tmp_path.iterdir()) == [destination]


def test_staging_directory_of_running_process_is_kept(tmp_path):
    with open_staging_directory(tmp_path / "out") as first_directory, open_staging_directory(tmp_path / "out"):
        assert first_directory.is_dir()
