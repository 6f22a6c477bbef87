"""Take a screenshot of the top of the HTML report. Needs playwright, and chromium on PATH.

python -m perf.report_screenshot csv/sample docs/report.png
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmark import cli


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results")
    parser.add_argument("output_path")
    parser.add_argument("--width", type=int, default=1360)
    flags = parser.parse_args()
    if not (chromium := shutil.which("chromium")):
        parser.error("no chromium is on PATH")
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        report_path = Path(directory) / "report.html"
        if exit_code := cli.main(["report", flags.results, "--html", str(report_path)]):
            return exit_code
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": flags.width, "height": 900})
        page.goto(report_path.as_uri())
        first_plot = page.locator("figure").first.bounding_box()
        assert first_plot
        # Plots render lazily, when they enter the viewport.
        page.set_viewport_size({"width": flags.width, "height": round(first_plot["y"] + first_plot["height"]) + 12})
        page.locator("figure .trace").first.wait_for(state="attached")
        page.wait_for_timeout(2000)
        page.screenshot(path=flags.output_path)
    return 0


if __name__ == "__main__":
    sys.exit(main())
