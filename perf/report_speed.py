"""Time the HTML report of synthetic results: `python -m perf.report_speed DIRECTORY`. Needs chromium on PATH."""

import shutil
import statistics
import sys
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from perf.common import BENCHMARK, print_verdict, time_process
from perf.record_loading import write_year
from tests.support.factories import make_row_grid, save_rows

PAGE_LOAD_COUNT, MAX_LOAD_SECONDS = 3, 2


def write_wide_run(directory: Path) -> None:
    models = [f"model{index}" for index in range(5)]
    save_rows(
        make_row_grid(models, 5, 4, (1, 2), (1, 2, 4, 8, 16), (16, 32, 64, 128, 256)),
        directory / "benchmark_detail_wide.csv",
    )


def time_page_load(browser: Browser, report_path: Path) -> tuple[float, float, float]:
    """Return the seconds to render the tables, then the first plot, then to apply a filter."""
    page = browser.new_page()
    start = time.perf_counter()
    page.goto(report_path.as_uri())
    page.locator("tbody tr").first.wait_for()
    load_time = time.perf_counter()
    page.locator("figure").first.scroll_into_view_if_needed()
    page.locator("figure .trace").first.wait_for(state="attached")
    plot_time = time.perf_counter()
    page.fill("#filter", "threads=2 4x64")
    filter_time = time.perf_counter()
    page.close()
    return load_time - start, plot_time - load_time, filter_time - plot_time


def main(output_directory: Path) -> None:
    for name, write_results in (("5,000 cells", write_wide_run), ("365 nights of 500 cells", write_year)):
        (directory := output_directory / write_results.__name__).mkdir(parents=True)
        write_results(directory)
        seconds, peak_mb, exit_code = time_process(
            [*BENCHMARK, "report", ".", "--html", "report.html"], directory, track_memory=True
        )
        assert exit_code == 0
        report_path = directory / "report.html"
        size_mb = report_path.stat().st_size / 1e6
        print(f"      {name}: written in {seconds:.1f} s and {peak_mb:.0f} MB; {size_mb:.1f} MB on disk")
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
            )
            timings = [time_page_load(browser, report_path) for _ in range(PAGE_LOAD_COUNT)]
        load_time, plot_time, filter_time = map(statistics.median, zip(*timings))
        summary = f"opens in {load_time:.2f} s, a plot {plot_time:.2f} s later, and a filter takes {filter_time:.2f} s"
        print_verdict(name, summary, load_time < MAX_LOAD_SECONDS)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
