"""Helpers for tests that load or inspect a bundle."""

import runpy
import sys

from tests.support.paths import ROOT


def load_predictor(bundle_directory, **options):
    return runpy.run_path(str(bundle_directory / "predict.py"))["Predictor"](**options)


def find_local_paths(bundle_directory, *directories):
    """Return (file, path) for each file of the bundle that names this project, its Python or one of `directories`."""
    local_paths = [str(path) for path in (ROOT, sys.prefix, *directories)]
    files = [path for path in bundle_directory.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return [(file.name, path) for file in files for path in local_paths if path.encode() in file.read_bytes()]
