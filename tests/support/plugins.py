"""Installation of plug-ins for a test."""

import contextlib
import importlib
import shutil
import sys


@contextlib.contextmanager
def install_distribution(site_directory, name, entry_points, modules=None):
    """Install the distribution `name` in `site_directory` as pip would, and uninstall it on exit.

    `entry_points` maps each group to {name: target}, and `modules` maps each module's name to its source.
    """
    from benchmark.core import plugins

    modules, dist_info = modules or {}, site_directory / f"{name}-1.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    sections = [
        f"[{group}]\n" + "".join(f"{key} = {target}\n" for key, target in targets.items())
        for group, targets in entry_points.items()
    ]
    (dist_info / "entry_points.txt").write_text("".join(sections))
    for module_name, source in modules.items():
        (site_directory / f"{module_name}.py").write_text(source)
    clear_entry_points = plugins._find_entry_points.cache_clear
    importlib.invalidate_caches()
    clear_entry_points()
    try:
        yield
    finally:
        shutil.rmtree(dist_info)
        shutil.rmtree(site_directory / "__pycache__", ignore_errors=True)
        for module_name in modules:
            (site_directory / f"{module_name}.py").unlink()
            sys.modules.pop(module_name, None)
        clear_entry_points()
