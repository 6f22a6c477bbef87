"""The timing loop used by all measurements."""

import gc
import time
from collections.abc import Callable, Sequence

NS_PER_MS = 1_000_000
WARM_UP_NS = 50 * NS_PER_MS
CPU_WARM_UP_CALLS = 32
"""Enough calls to warm caches and allocators at any latency. A GPU also needs WARM_UP_NS to raise its clock."""
WAKE_UP_NS = NS_PER_MS
LONG_CALL_NS = 50 * NS_PER_MS
"""Refilling the caches takes about 1 ms, which is negligible for a call of this duration."""
BURST_NS = 15 * NS_PER_MS

Action = Callable[[], object]
Clock = Callable[[], int]


def time_calls(
    run: Action,
    synchronize: Action,
    should_stop: Callable[[int, int], bool],
    clock: Clock = time.perf_counter_ns,
    setup_actions: Sequence[Action] = (),
) -> list[int]:
    """Call `run` until `should_stop(call_count, total_ns)` is true, and return each call's nanoseconds.

    Each sample includes `synchronize`. Before each call, the next of `setup_actions` sets up its inputs, untimed.
    """
    samples: list[int] = []
    total_ns = 0
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        synchronize()
        while not should_stop(len(samples), total_ns):
            if setup_actions:
                setup_actions[len(samples) % len(setup_actions)]()
                synchronize()
            start = clock()
            run()
            synchronize()
            elapsed = clock() - start
            samples.append(elapsed)
            total_ns += elapsed
    finally:
        if was_gc_enabled:
            gc.enable()
    return samples


def time_once(run: Action, synchronize: Action) -> int:
    return time_calls(run, synchronize, lambda call_count, _: call_count > 0, time.perf_counter_ns)[0]


class BurstTimer:
    """Times the bursts of one cell in one round. Other workers run between bursts and evict its cached data."""

    def __init__(self, run: Action, synchronize: Action, on_cpu: bool, clock: Clock = time.perf_counter_ns) -> None:
        self.run, self.synchronize, self.on_cpu, self.clock = run, synchronize, on_cpu, clock
        self.samples: list[list[int]] = []
        self.skip_initial_warm_up = False

    def run_burst(
        self, call_count: int | None, setup_actions: Sequence[Action] = (), on_warmed_up: Action = lambda: None
    ) -> list[int]:
        """Warm up, call `on_warmed_up`, then time `call_count` calls, or calls for BURST_NS if it is None."""

        def is_burst_complete(completed_calls: int, total_ns: int) -> bool:
            return total_ns >= BURST_NS if call_count is None else completed_calls >= call_count

        def is_warm(completed_calls: int, total_ns: int) -> bool:
            """Also warm up each shape: an engine's first call at a shape is slower, which matters for short calls."""
            if self.skip_initial_warm_up and not self.samples:
                return True
            has_new_shapes = (
                completed_calls < len(setup_actions) and total_ns < WARM_UP_NS and not self._has_long_calls()
            )
            return self._is_warm(completed_calls, total_ns) and not has_new_shapes

        time_calls(self.run, self.synchronize, is_warm, self.clock, setup_actions)
        on_warmed_up()
        self.samples.append(time_calls(self.run, self.synchronize, is_burst_complete, self.clock, setup_actions))
        return self.samples[-1]

    def _is_warm(self, completed_calls: int, total_ns: int) -> bool:
        if not self.samples or not self.on_cpu:  # A GPU may have lowered its clock since the last burst.
            return total_ns >= WARM_UP_NS or (self.on_cpu and completed_calls >= CPU_WARM_UP_CALLS)
        return total_ns >= WAKE_UP_NS or self._has_long_calls()

    def _has_long_calls(self) -> bool:
        return bool(self.samples) and min(self.samples[-1]) >= LONG_CALL_NS
