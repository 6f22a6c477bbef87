"""The distribution of test files over pytest-xdist's processes."""

from pathlib import PurePosixPath

from xdist.scheduler import LoadFileScheduling

FILE_GROUPS = (
    ("test_fusion.py", "test_models.py", "test_model_defaults.py", "test_precision.py"),
    ("test_generation.py", "test_tensorflow_devices.py", "test_tensorflow_export.py"),
)
"""Files that share a slow setup: the exports of the same models, and the import of TensorFlow."""


class FileGroupScheduling(LoadFileScheduling):
    """`--dist loadfile`, with the files of each of FILE_GROUPS in one process."""

    def _split_scope(self, nodeid):
        path = super()._split_scope(nodeid)
        return next((group[0] for group in FILE_GROUPS if PurePosixPath(path).name in group), path)
