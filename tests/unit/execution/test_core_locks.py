"""The per-core locks that serialize concurrent runs."""

import contextlib

from benchmark.execution import core_locks


def test_lock_cores_does_not_block_on_disjoint_cores(monkeypatch):
    wait_messages = []
    with contextlib.ExitStack() as stack:
        for cores in (["0", "1"], ["2"]):
            monkeypatch.setattr(core_locks, "list_affinity_cores", cores.copy)
            stack.enter_context(core_locks.lock_cores(wait_messages.append, 1))
    assert wait_messages == []
