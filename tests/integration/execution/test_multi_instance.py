"""`--instances`, with a real engine."""

import pytest

from benchmark.measure import host


@pytest.mark.skipif(host.get_max_threads() < 2, reason="needs two CPUs")
def test_instances_run_concurrently_and_sum_throughput_and_memory(run_benchmark, get_tiny_model):
    model_directory, max_threads = get_tiny_model("bert"), host.get_max_threads()
    frame = run_benchmark(model_directory, instances=[1, 2], num_threads=[1, max_threads], test_times=6, batch_sizes=3)
    assert list(frame.threads) == [1, 1, max_threads, max_threads]
    assert list(frame.instances) == [1, 2, 1, 2]
    assert list(frame.status) == ["ok", "ok", "ok", "skipped"]
    assert list(frame.test_times[:2]) == [6, 12]
    assert frame.items_per_s[0] == pytest.approx(3000 / frame.average_latency_ms[0])
    assert frame.items_per_s[1] >= 2 * 3000 / frame.average_latency_ms[1] * (1 - 1e-9)
    assert frame.peak_memory_mb[1] > 1.5 * frame.peak_memory_mb[0]
    dry_run_frame = run_benchmark(model_directory, instances=2, num_threads=0, dry_run=True)
    assert set(dry_run_frame.threads) == {host.count_usable_cores() // 2 or 1}
