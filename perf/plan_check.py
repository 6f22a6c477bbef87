"""Write a plan from results, load it, and print the planned and reproduced error and latency.

python -m perf.plan_check RESULTS... [--plan FILE.yaml] [--max_error X]
"""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import benchmark
from benchmark.core.config import format_label
from benchmark.deploy.plan.reader import USE_VALUES, read_plan
from benchmark.measure.timing import BurstTimer
from benchmark.report.terminal import format_interval, format_number, print_table

HEADINGS = ("model", "runs", "planned error", "reproduced", "planned ms", "95% interval", "reproduced ms", "ratio", "")
BURST_COUNT = 3


def generate_table_rows(plan_path: Path) -> Iterator[tuple[str, ...]]:
    for entry in read_plan(plan_path)["choices"]:
        filters = entry["model"] | {name: entry[name] for name in ("batch_size", "sequence_length")}
        for use in (use for use in USE_VALUES if use in entry and entry[use].get("status", "ok") == "ok"):
            model = benchmark.load_plan(plan_path, use=use, **filters)
            [route] = model.routes
            setup, planned = route.choice.setup, route.choice.evidence
            timer = BurstTimer(partial(model, route.example), lambda: None, on_cpu=True)
            samples = [timer.run_burst(7) for _ in range(BURST_COUNT)]
            median_ms = statistics.median(map(statistics.median, samples)) / 1e6
            yield (
                f"{setup.config.model_name} {route.choice.shape}",
                ", ".join(map(format_label, setup.parts or [setup.config])),
                f"{planned['relative_error']:.3g}",
                f"{route.relative_error:.3g}",
                format_number(planned["median_latency_ms"]),
                format_interval((planned["ci_low_ms"], planned["ci_high_ms"])),
                format_number(median_ms),
                f"{median_ms / planned['median_latency_ms']:.2f}",
                "chosen" if use == entry["use"] else "",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+")
    parser.add_argument("--plan", type=Path, default=Path("plan.yaml"))
    parser.add_argument("--max_error", type=float, default=0.05)
    flags = parser.parse_args()
    benchmark.recommend(flags.results, flags.max_error, plan=flags.plan)
    print_table(HEADINGS, list(generate_table_rows(flags.plan)), text_column_count=2)


if __name__ == "__main__":
    main()
