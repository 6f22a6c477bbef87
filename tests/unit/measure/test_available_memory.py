"""The memory that is left under cgroup limits. The file formats are those of the kernel's cgroup documentation."""

import math

import pytest

from benchmark.measure.available_memory import read_cgroup_headroom


def make_v2_files(directory, limit, usage):
    statistics = "anon 100\nfile 90\nshmem 20\nactive_file 30\ninactive_file 40\nslab_reclaimable 5\n"
    files = {"memory.max": f"{limit}\n", "memory.current": f"{usage}\n", "memory.stat": statistics}
    return {f"{directory}/{name}": content for name, content in files.items()}


V1_FILES = {
    "memory/memory.limit_in_bytes": "1000\n",
    "memory/memory.usage_in_bytes": "600\n",
    "memory/memory.stat": "inactive_file 1\ntotal_active_file 30\ntotal_inactive_file 40\n",
}


@pytest.mark.parametrize(
    ("membership", "cgroup_files", "expected_bytes"),
    [
        ("", {}, math.inf),
        ("0::/", make_v2_files(".", "max", 600), math.inf),
        ("0::/", make_v2_files(".", 1000, 600), 475),
        ("0::/pod/job", make_v2_files("pod/job", 5000, 200) | make_v2_files("pod", 1000, 900), 175),
        ("4:memory:/docker/id\n1:cpu,cpuacct:/\n0::/\n", V1_FILES, 470),
    ],
)
def test_read_cgroup_headroom_returns_lowest_and_counts_page_cache_as_free(
    tmp_path, membership, cgroup_files, expected_bytes
):
    for name, content in cgroup_files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert read_cgroup_headroom(tmp_path, membership) == expected_bytes
