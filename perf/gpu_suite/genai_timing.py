"""Time onnxruntime-genai on the prompt of a generation reference, and print one JSON line for each variant."""

import argparse
import json
import statistics
import sys
from pathlib import Path

import psutil

from exporters.data.examples import StoredExamples
from perf.generation.genai_peer import GenaiRuntime
from perf.generation.peer import PeerInputs
from perf.generation.runtime import time_request, warm_up_runtime

BUILDER_VARIANTS = {"cpu": [()], "cuda": [("enable_cuda_graph=true",), ("enable_cuda_graph=false",)]}


def main() -> None:
    parser = argparse.ArgumentParser("python -m perf.gpu_suite.genai_timing", description=__doc__)
    parser.add_argument("suite_directory", type=Path, help="its subdirectory `site` may contain onnxruntime-genai")
    parser.add_argument("checkpoint_directory", type=Path)
    parser.add_argument("reference_directory", type=Path)
    parser.add_argument("--provider", choices=BUILDER_VARIANTS, required=True)
    parser.add_argument("--precision", required=True)
    parser.add_argument("--generate", type=int, required=True)
    parser.add_argument("--requests", type=int, required=True)
    options = parser.parse_args()
    sys.path.append(str(options.suite_directory / "site"))
    inputs = PeerInputs(
        root=options.suite_directory,
        output_directory=Path.cwd(),
        checkpoint_directory=options.checkpoint_directory.resolve(),
        reference_directory=options.reference_directory,
        precision=options.precision,
        threads=psutil.cpu_count(logical=False) or 1,
        provider=options.provider,
    )
    prompt = next(iter(StoredExamples(options.reference_directory))).inputs["input_ids"][0].tolist()
    for builder_options in BUILDER_VARIANTS[options.provider]:
        runtime = GenaiRuntime(inputs, (*builder_options, "prune_lm_head=true"), {})
        warm_up_runtime(runtime)
        replies = [time_request(runtime, prompt, options.generate) for _ in range(options.requests)]
        result = {
            "name": runtime.name,
            "tokens_per_s": statistics.median(reply.tokens_per_s for reply in replies),
            "ttft_ms": statistics.median(reply.first_token_seconds for reply in replies) * 1000,
            "accuracy": runtime.describe_accuracy(),
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
