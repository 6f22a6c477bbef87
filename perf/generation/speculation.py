"""Speculation on chats that run to their natural end, alternating with plain decoding and the peers' speculation."""

import json
import random
from collections.abc import Sequence

import numpy as np

from perf.common import print_verdict
from perf.generation.case import Chat, GenerationCase, read_chats
from perf.generation.runtime import Reply, Runtime, time_request, warm_up_runtime

MIN_SPEEDUPS = {"rewriting": 1.5, "extraction": 1.5, "summaries": 0.97, "open_questions": 0.97}
"""The target of each group on the CPU, over plain decoding on the same engine."""
SCREENED_GROUPS = ("rewriting", "extraction")
MAX_NEW_TOKENS = 256
DEFAULT_ITERATIONS = 2


def compare_speculation(case: GenerationCase) -> None:
    """Each peer runs each prompt once, and its speedup is against the first iteration."""
    pairs = [(case.open_engine(engine), case.open_engine(engine, case.speculative_tokens)) for engine in case.engines]
    peers = [variant for name in case.peers if (variant := _select_variant(case, name))]
    for peer in peers:
        warm_up_runtime(peer)
    rng = random.Random(0)
    for group, chats in read_chats(case.prompt_set).items():
        replies: dict[Runtime, list[list[Reply]]] = {runtime: [] for pair in (*pairs, peers) for runtime in pair}
        for chat in chats[: case.prompts_per_group]:
            for runtime_replies in replies.values():
                runtime_replies.append([])
            order = [runtime for pair in pairs for runtime in rng.sample(pair, 2)]
            for iteration in range(case.iterations or DEFAULT_ITERATIONS):
                for runtime in order if iteration else (*peers, *order):
                    replies[runtime][-1].append(_time_chat(case, runtime, chat))
                order.reverse()
        rates = {key: np.array([[reply.tokens_per_s for reply in row] for row in replies[key]]) for key in replies}
        for runtime in replies:
            description = _describe_replies([row[0] for row in replies[runtime]], np.median(rates[runtime]))
            print(f"      {group}, {runtime.name}: {description}", flush=True)
        for baseline, candidate in pairs:
            speedups = rates[candidate] / rates[baseline]
            by_prompt = ", ".join(f"{speedup:.2f}" for speedup in np.median(speedups, 1))
            summary = f"{np.median(speedups):.2f}x plain decoding (by prompt: {by_prompt})"
            for peer in peers:
                summary += f"; {np.median(rates[candidate][:, :1] / rates[peer]):.2f}x {peer.name.split()[0]}"
            label = f"{case}, {candidate.name}, {group} (at least {MIN_SPEEDUPS[group]}x)"
            print_verdict(label, summary, np.median(speedups) >= MIN_SPEEDUPS[group])


def _time_chat(case: GenerationCase, runtime: Runtime, chat: Chat) -> Reply:
    encoder = case.open_engine(case.engines[0])
    return time_request(runtime, encoder.encode_chat(chat), MAX_NEW_TOKENS, encoder.end_tokens)


def _describe_replies(replies: Sequence[Reply], token_rate: float) -> str:
    lengths = [len(reply.tokens) for reply in replies]
    tokens_per_step = (sum(lengths) - len(lengths)) / sum(reply.step_count for reply in replies)
    description = f"{token_rate:.1f} tokens/s, {tokens_per_step:.2f} tokens per step, replies of {lengths} tokens"
    if MAX_NEW_TOKENS in lengths:
        description += f": INVALID, a reply has no end token within {MAX_NEW_TOKENS}"
    return description


def _select_variant(case: GenerationCase, peer_name: str) -> Runtime | None:
    """Return the peer's fastest speculation on tuning prompts. The choice is stored, and serves every model."""
    variants = {variant.name: variant for variant in case.open_speculative_variants(peer_name)}
    if not variants:
        return None
    path, key = case.directory / "speculation_settings.json", f"{peer_name} {case.precision}"
    choices = json.loads(path.read_bytes()) if path.is_file() else {}
    if choices.get(key) not in variants:
        chats, rates = [read_chats("tuning")[group][0] for group in SCREENED_GROUPS], {}
        for name, variant in variants.items():
            warm_up_runtime(variant)
            rates[name] = np.mean([_time_chat(case, variant, chat).tokens_per_s for chat in chats])
            print(f"      screening {name}: {rates[name]:.1f} tokens/s", flush=True)
        choices[key] = max(rates, key=rates.__getitem__)
        path.write_text(json.dumps(choices, indent=2))
    return variants[choices[key]]
