"""The HTML report, in Chromium."""

import shutil

import pandas as pd
import pytest

from benchmark.core.config import Config
from tests.support.factories import make_load_rows, make_row, make_row_grid, save_rows
from tests.support.history_factory import CONFIGS, add_control, make_night

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

MODEL_NAME_WITH_MARKUP = "models/<b>x</b> $a_$ 模型 </script><img src=x>"
ORT = "onnxruntime"
CHANGES_TITLE = "What changed in the latest run"
UNMEASURED_TITLE = "Cells with no measurement"
ALL_CELLS_TITLE = "All cells"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )


@pytest.fixture
def open_report(browser, run_command, working_directory):
    """Open the report of a list of rows or a frame. Teardown asserts that it fetched nothing and logged no error."""
    request_urls, errors, pages = [], [], []
    results_path, report_url = working_directory / "d.csv", (working_directory / "out/report.html").as_uri()

    def open_page(results, **page_options):
        if isinstance(results, pd.DataFrame):
            results.assign(median_latency_ms=results.average_latency_ms).to_csv(results_path, index=False)
        else:
            save_rows(results, results_path)
        assert run_command("report", "d.csv", "--html", "out/report.html")[0] == 0
        pages.append(page := browser.new_page(**page_options))
        page.set_default_timeout(60_000)
        page.on("request", lambda request: request_urls.append(request.url))
        page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        page.on("pageerror", errors.append)
        page.goto(report_url)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert set(request_urls) == {report_url}
    assert errors == []


def get_section_titles(page):
    return page.locator("h2").all_inner_texts()


def get_section(page, title):
    return page.locator("section").filter(has=page.get_by_role("heading", name=title, exact=True))


def read_table(section):
    """Return a dict from column name to text for each rendered row."""
    script = "rows => rows.map(row => Object.fromEntries([...row.cells].map(td => [td.dataset.name, td.textContent])))"
    return section.locator("tbody tr").evaluate_all(script)


def wait_for_traces(figure):
    """Scroll to the figure, wait until it is rendered, and return its Plotly traces."""
    figure.scroll_into_view_if_needed()
    figure.locator(".trace").first.wait_for(state="attached")
    return figure.locator(".plot").evaluate("plot => plot.data")


def get_hover_text(figure, point):
    box = point.bounding_box()
    figure.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    label = figure.locator(".hovertext")
    label.wait_for()
    return " ".join(label.locator("tspan.line").all_text_contents())


def test_page_shows_regressions_and_failures_first_with_plots(open_report):
    slowed_config, failed_config = CONFIGS[0], CONFIGS[2]
    configs = CONFIGS + [Config(f"other{index}", ORT) for index in range(4)]
    runs = [make_night(day, configs=configs) for day in range(7)]
    runs.append(
        make_night(7, lambda config, length: 1.5 if (config, length) == (slowed_config, 8) else 1, configs=configs)
    )
    runs = [add_control(run, host=1.4 if day == 3 else 1) for day, run in enumerate(runs)]
    is_failed = (runs[7].engine == failed_config.engine) & (runs[7].threads == 1) & (runs[7].sequence_length == 8)
    runs[7].loc[is_failed, ["status", "reason", "average_latency_ms"]] = "failed", "it crashed", None
    page = open_report(pd.concat(runs))

    changes_section = get_section(page, CHANGES_TITLE)
    assert get_section_titles(page)[0] == CHANGES_TITLE
    assert "Regression in 2 Configs" in changes_section.inner_text()
    changes = read_table(changes_section)
    assert [row["cell"] for row in changes] == [
        "m · onnxruntime fp32 threads=1 · 1x8",
        "m · torch fp32 threads=1 · 1x8",
    ]
    assert [row["why"].split()[-1] for row in changes] == ["slower", "crashed"]
    assert float(changes[0]["ratio"]) == pytest.approx(1.5, abs=0.05)
    [figure] = changes_section.locator("figure").all()
    slowed_trace, _, failed_trace, failure_markers = wait_for_traces(figure)
    assert slowed_trace["y"][-1] == pytest.approx(12, rel=0.05)
    assert failed_trace["y"][-1] is None
    assert failure_markers["x"] == [7]
    assert "failed: it crashed" in get_hover_text(figure, figure.locator(".trace").last.locator(".point"))
    assert "the host was 40% slower" in slowed_trace["hovertext"][3].replace("<br>", " ")
    assert get_section(page, "History").locator(".more").inner_text().startswith("6 of 35 plots")


def test_page_marks_load_failure_in_model_history(open_report):
    rows = [
        make_row(model_class="AutoModelForMaskedLM", run_id=f"run{day}", datetime=f"2027-01-0{day} 10:00Z")
        for day in (1, 2)
    ]
    failed_row = make_row(
        status="failed", reason="no such model", modality="", checkpoint="", run_id="run3", datetime="2027-01-03 10:00Z"
    )
    page = open_report([*rows, failed_row])
    assert wait_for_traces(page.locator("figure").first)[1]["x"] == [2]
    assert [row["status"] for row in read_table(get_section(page, UNMEASURED_TITLE))] == ["failed", "outdated"]


def test_page_lists_failed_outdated_and_untimed_cells_and_old_choices(open_report):
    failed_rows = [
        make_row(engine, status="failed", reason="out of memory", host=host, batch_size=batch_size, ms=123.4)
        for engine, host in ((ORT, "left"), ("torch2", "right"))
        for batch_size in range(1, 9)
    ]
    later_run = {"run_id": "run2", "datetime": "2027-02-01 09:00:00+00:00", "version": "2.0"}
    untimed = {"batch_size": 0, "sequence_length": 0, "median_latency_ms": None, "reason": "checked, and not timed"}
    page = open_report(
        [
            *failed_rows,
            make_row(model_name="old"),
            make_row(sequence_length=99),
            make_row(checkpoint="new", **later_run),
            make_row(ORT, model_name="untimed", **untimed, **later_run),
            make_row(model_name="noisy", noisy=True, **later_run),
        ]
    )

    unmeasured_rows = read_table(get_section(page, UNMEASURED_TITLE))
    assert {(row["cell"], row["host"]) for row in unmeasured_rows if row["status"] == "failed"} == {
        (f"bert · {row.config.engine} fp32 threads=1 · {row.shape}", row.host) for row in failed_rows
    }
    assert [row["why"] for row in unmeasured_rows if "1x99" in row["cell"]] == [
        "the checkpoint was abc, and is now new: measure it again"
    ]
    recommendations = read_table(get_section(page, "Recommendation"))
    choices = {row["model and shape"]: row for row in recommendations if row["host"] == "box"}
    assert choices["old · 1x8"]["measured"][:10] == "2027-01-01"
    assert choices["old · 1x8"]["version"] == "1"
    assert choices["bert · 1x8"]["measured"][:10] == "2027-02-01"
    assert choices["bert · 1x8"]["version"] == "2.0"
    assert "checked, and not timed" in read_table(get_section(page, ALL_CELLS_TITLE))[-1]["notes"]
    header_text = page.locator("header").inner_text()
    assert "1 cell is noisy" in header_text
    assert "add --rounds" in header_text
    assert "Error is the difference between" in header_text
    assert "123.4" not in page.inner_text("body")


@pytest.mark.parametrize(
    ("model_indices", "batch_sizes"),
    [((2, 3), (1, 4)), pytest.param(range(5), (1, 2, 4, 8, 16), marks=pytest.mark.slow)],
    ids=["800_cells", "5000_cells"],
)
def test_page_sorts_filters_and_plots_many_cells(open_report, model_indices, batch_sizes):
    model_names = [f"model{index}" for index in model_indices]
    rows = make_row_grid(model_names, 5, 4, (1, 2), batch_sizes, (16, 32, 64, 128, 256))
    latencies = [row.latency for row in rows if row.is_timed]
    page = open_report(rows)
    section = get_section(page, ALL_CELLS_TITLE)
    assert section.locator(".more").inner_text().startswith(f"50 of {len(latencies)} rows")
    section.get_by_role("button", name="median ms").click()
    assert float(read_table(section)[0]["median ms"]) == pytest.approx(max(latencies), abs=1)

    page.fill("#filter", "MODEL3 torchscript int8 threads=2 4x64")
    [expected_ms] = [
        row.latency
        for row in rows
        if (row["model_name"], row["engine"], row["precision"], row["threads"], row.shape)
        == ("model3", "torchscript", "int8", 2, (4, 64))
    ]
    assert [float(row["median ms"]) for row in read_table(section)] == [pytest.approx(expected_ms, rel=1e-3)]
    [figure] = get_section(page, "Latency by sequence length").locator("figure").all()
    assert len(wait_for_traces(figure)) == 1
    assert f"median latency, ms: {expected_ms:.4g}" in get_hover_text(figure, figure.locator(".point").nth(2))


def test_page_plots_generation_throughput_and_task_score(open_report):
    dataset = {"data": "d.csv", "task_metric": "accuracy", "task_score": 0.9, "data_rows": 500, "sequence_length": 0}
    generation = {"workload": "generate", "workload_options": '{"generate": 64}', "ttft_ms": 70, "tokens_per_s": 130}
    page = open_report(
        [
            make_row(ORT, threads=2, items_per_s=250, score_kept=1, **dataset),
            make_row(ORT, model_name="gpt2", **generation),
            make_row(ORT, instances=2, items_per_s=330, score_kept=0.995, **dataset),
        ]
    )
    generation_figures = get_section(page, "Generation").locator("figure").all()
    assert [wait_for_traces(figure)[0]["x"] for figure in generation_figures] == [[70], [130]]
    throughput_figure = get_section(page, "Throughput").locator("figure")
    assert [trace["x"] for trace in wait_for_traces(throughput_figure)] == [[250], [330]]
    score_figure = get_section(page, "Task score against throughput").locator("figure")
    assert [trace["y"] for trace in wait_for_traces(score_figure)] == [[0.995], [1]]
    assert [text[1:] for text in score_figure.locator(".legend button").all_text_contents()] == [
        "onnxruntime fp32 threads=1 instances=2",
        "onnxruntime fp32 threads=2",
    ]


def test_page_escapes_markup_and_fits_mobile_viewport_in_dark_mode(open_report):
    markup = '<a href="x">%{y}</a>'
    rows = make_row_grid([MODEL_NAME_WITH_MARKUP], engines=2, precisions=1, runs=2)
    cell = {"model_name": MODEL_NAME_WITH_MARKUP, "batch_size": 4, "sequence_length": 128, "threads": 2}
    rows.append(make_row(ORT, switches=markup, **cell))
    page = open_report(rows, viewport={"width": 390, "height": 800}, color_scheme="dark")
    assert page.locator("figcaption").first.inner_text().startswith(MODEL_NAME_WITH_MARKUP)
    figure = get_section(page, "Speed-up over eager").locator("figure").first
    wait_for_traces(figure)
    assert markup in " ".join(figure.locator(".ytick tspan").all_text_contents())
    assert page.locator("b, img, svg a").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator(".scroll").evaluate_all("boxes => boxes.every(box => box.scrollWidth <= box.clientWidth)")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 24, 28)"
    assert figure.locator(".plot").evaluate("plot => plot.layout.paper_bgcolor") == "#16181c"


def test_page_plots_median_p99_and_overloaded_rates(open_report):
    page = open_report(make_load_rows())
    table_rows = read_table(get_section(page, "Request rates"))
    assert [row["requests/s"] for row in table_rows] == ["10", "50", "100"] * 2
    median, p99, overloaded, *_ = wait_for_traces(get_section(page, "Latency under load").locator("figure"))
    assert median["y"] == [11, 51, None]
    assert p99["y"] == [33, 153, None]
    assert overloaded["x"] == [100]
    assert overloaded["y"][0] > 174
    assert UNMEASURED_TITLE not in get_section_titles(page)


def test_page_omits_empty_sections_and_percentiles_with_too_few_samples(open_report):
    page = open_report([make_row(test_times=count, sequence_length=count) for count in (29, 30, 60, 300)])
    assert get_section_titles(page) == ["Recommendation", "Latency by sequence length", ALL_CELLS_TITLE, "Hosts"]
    rows = read_table(get_section(page, ALL_CELLS_TITLE))
    percentiles = [[percentile for percentile in (90, 95, 99) if row[f"p{percentile} ms"]] for row in rows]
    assert percentiles == [[], [90], [90, 95], [90, 95, 99]]
