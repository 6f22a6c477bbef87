"""Plain decoding and the time to the first token, alternating request by request with each peer's best variants."""

import random
import time
from collections.abc import Iterator, Sequence

import numpy as np

from perf.common import print_verdict
from perf.generation.case import GenerationCase
from perf.generation.runtime import Reply, Runtime, time_request, warm_up_runtime

MIN_DECODE_SPEEDUP, MIN_FIRST_TOKEN_SPEEDUP = 1.15, 2.0
"""The targets for int8."""
DEFAULT_ITERATIONS = 7


def iter_runtimes(case: GenerationCase) -> Iterator[Runtime]:
    yield from map(case.open_engine, case.engines)
    for peer_name in case.peers:
        yield from case.open_plain_variants(peer_name)


def compare_decoding(case: GenerationCase) -> None:
    own_runtimes = list(map(case.open_engine, case.engines))
    prompt = own_runtimes[0].workload.example.inputs["input_ids"][0].tolist()
    peers = [variant for name in case.peers for variant in _screen_variants(case, name, prompt)]
    replies: dict[Runtime, list[Reply]] = {runtime: [] for runtime in (*own_runtimes, *peers)}
    rng = random.Random(0)
    for _ in range(case.iterations or DEFAULT_ITERATIONS):
        for runtime in rng.sample(list(replies), len(replies)):
            replies[runtime].append(time_request(runtime, prompt, case.new_token_count))
    first_token_ms = {key: np.array([reply.first_token_seconds * 1000 for reply in replies[key]]) for key in replies}
    token_rates = {key: np.array([reply.tokens_per_s for reply in replies[key]]) for key in replies}

    bytes_per_second = measure_memory_bandwidth()
    print(
        f"      {case}, {len(prompt)} + {case.new_token_count} tokens; memory reads {bytes_per_second / 1e9:.1f} GB/s"
    )
    for runtime in replies:
        token_rate = np.median(token_rates[runtime])
        line = f"first token {np.median(first_token_ms[runtime]):.0f} ms, {token_rate:.1f} tokens/s"
        if runtime in own_runtimes:
            line += f", {token_rate * runtime.artifact_bytes / bytes_per_second:.0%} of the memory bandwidth"
        print(f"      {runtime.name}: {line}, {runtime.describe_accuracy()}", flush=True)
    for runtime in own_runtimes if peers else ():
        speedups = {peer: token_rates[runtime] / token_rates[peer] for peer in peers}
        _print_speedups(case, f"{runtime.name}, decoding", speedups, MIN_DECODE_SPEEDUP)
        speedups = {peer: first_token_ms[peer] / first_token_ms[runtime] for peer in peers}
        _print_speedups(case, f"{runtime.name}, first token", speedups, MIN_FIRST_TOKEN_SPEEDUP)


def measure_memory_bandwidth() -> float:
    """Return the bytes per second that all cores read in a large matrix-vector product."""
    matrix, vector = np.ones((16_384, 8192), np.float32), np.ones(8192, np.float32)
    seconds = []
    for _ in range(9):
        start = time.perf_counter()
        matrix @ vector
        seconds.append(time.perf_counter() - start)
    return matrix.nbytes / min(seconds)


def _screen_variants(case: GenerationCase, peer_name: str, prompt: Sequence[int]) -> list[Runtime]:
    """Return the variant of a peer that decodes fastest, and the one with the earliest first token if it differs."""
    replies = {}
    for variant in case.open_plain_variants(peer_name):
        warm_up_runtime(variant)
        replies[variant] = time_request(variant, prompt, case.new_token_count)
    costs = (lambda key: replies[key].decode_seconds, lambda key: replies[key].first_token_seconds)
    return list(dict.fromkeys(min(replies, key=get_cost) for get_cost in costs if replies))


def _print_speedups(case: GenerationCase, label: str, speedups: dict[Runtime, np.ndarray], target: float) -> None:
    """Print the median speedup over each peer, fastest peer first. The verdict is on that one."""
    peers = sorted(speedups, key=lambda peer: np.median(speedups[peer]))
    summary = "; ".join(
        f"{np.median(speedups[peer]):.2f}x ({speedups[peer].min():.2f} to {speedups[peer].max():.2f}) {peer.name}"
        for peer in peers
    )
    if case.precision == "int8":
        print_verdict(f"{case}, {label} (at least {target}x)", summary, np.median(speedups[peers[0]]) >= target)
    else:
        print(f"      {case}, {label}: {summary}", flush=True)
