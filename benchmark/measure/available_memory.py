"""The host memory that this process's children can still allocate."""

import contextlib
import math
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmark.measure.host import CGROUP_ROOT

CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


class _MemoryController(NamedTuple):
    directory_name: str
    limit_filename: str
    usage_filename: str
    reclaimable_keys: tuple[str, ...]
    """The keys of memory.stat that count towards the usage, and that the kernel frees on demand."""


CONTROLLERS = {
    "": _MemoryController("", "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    "memory": _MemoryController(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}
"""cgroup v2 and v1, by the controller's name in `CGROUP_MEMBERSHIP`."""


def get_available_bytes() -> float:
    """Return the memory that can be allocated without swapping or exceeding a cgroup's limit."""
    membership = CGROUP_MEMBERSHIP.read_text() if CGROUP_MEMBERSHIP.is_file() else ""
    return min(psutil.virtual_memory().available, read_cgroup_headroom(CGROUP_ROOT, membership))


def read_cgroup_headroom(cgroup_root: Path, membership: str) -> float:
    """Return the fewest bytes that a cgroup in `membership`, or an ancestor of it, has left under its limit."""
    headroom = math.inf
    for line in membership.splitlines():
        _, controller_name, cgroup_path = line.split(":", 2)
        if controller := CONTROLLERS.get(controller_name):
            cgroup = Path(cgroup_path.strip("/"))
            for ancestor in (cgroup, *cgroup.parents):
                # A container sees only some of the directories, and an unlimited cgroup's limit is "max".
                with contextlib.suppress(OSError, ValueError):
                    directory = cgroup_root / controller.directory_name / ancestor
                    headroom = min(headroom, _read_headroom(directory, controller))
    return headroom


def _read_headroom(directory: Path, controller: _MemoryController) -> int:
    limit = int((directory / controller.limit_filename).read_text())
    usage = int((directory / controller.usage_filename).read_text())
    statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
    return limit - usage + sum(int(statistics.get(key, 0)) for key in controller.reclaimable_keys)
