"""`python -m perf.generation DIRECTORY [PART ...] --model M`. The peers are not dependencies, and go in DIRECTORY:

    pip install --no-deps --target DIRECTORY/site onnxruntime-genai diskcache
    tar xzf llama_cpp_python-*.tar.gz -C DIRECTORY && mv DIRECTORY/llama_cpp_python-* DIRECTORY/llama_cpp_python

The archive is the sdist of llama-cpp-python, which contains llama.cpp. `plain` and `speculation` need an idle host.
`prepare` builds what they load, and times nothing. Delete DIRECTORY/speculation_settings.json to screen again.
"""

import argparse
import sys
from pathlib import Path

import psutil

from perf.generation import memory, plain, speculation
from perf.generation.case import PEER_NAMES, GenerationCase


def prepare_runtimes(case: GenerationCase) -> None:
    for runtime in plain.iter_runtimes(case):
        print(f"      {runtime.name}: {runtime.describe_accuracy()}", flush=True)
    for peer_name in case.peers:
        case.open_speculative_variants(peer_name)


PARTS = {
    "prepare": prepare_runtimes,
    "plain": plain.compare_decoding,
    "speculation": speculation.compare_speculation,
    "memory": memory.check_peak_memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=lambda text: Path(text).resolve())
    parser.add_argument("parts", nargs="*", default=["plain", "speculation", "memory"], help=", ".join(PARTS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engines", nargs="+", default=["onnxruntime", "openvino"])
    parser.add_argument("--peers", nargs="*", choices=PEER_NAMES, default=["genai", "llama.cpp"])
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "int8", "int4"], default=["int8"])
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("-s", dest="prompt_length", type=int, default=128)
    parser.add_argument("--generate", dest="new_token_count", type=int, default=64)
    parser.add_argument("--iterations", type=int, help="default: 7 in plain, and 2 for each prompt in speculation")
    parser.add_argument("--speculative_tokens", type=int, default=15)
    parser.add_argument("--prompt_set", choices=["tuning", "held_out"], default="held_out")
    parser.add_argument("--prompts_per_group", type=int, help="default: all")
    options = vars(parser.parse_intermixed_args())
    parts, precisions = options.pop("parts"), options.pop("precisions")
    if unknown_parts := sorted(set(parts) - set(PARTS)):
        parser.error(f"PART takes {', '.join(PARTS)}, not {unknown_parts[0]}")
    sys.path += [str(options["directory"] / name) for name in ("site", "llama_cpp_python")]
    for precision in precisions:
        case = GenerationCase(**options, precision=precision)
        for part in parts:
            PARTS[part](case)


if __name__ == "__main__":
    main()
