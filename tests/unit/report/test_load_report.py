"""The terminal table and the chart of rows under `--request_rate`."""

from benchmark.analysis.limits import Limits
from benchmark.report import charts, plots_draw, terminal
from benchmark.report.page.charts import serialize_chart
from benchmark.report.slices import build_palette
from tests.support.factories import make_load_rows


def test_terminal_shows_rate_percentiles_and_stages(capsys):
    terminal.print_results(make_load_rows()[:3])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "requests/s achieved/s median ms p99 ms queue ms preprocess ms model ms postprocess ms" in lines[3]
    assert lines[4] == "1 onnxruntime fp32 10 10.0 11.0 33.0 2.00 0.500 8.00 0.100 1e-06 ok"
    assert lines[6] == "1 onnxruntime fp32 100 75.0 1e-06 overloaded"
    assert lines[7] == "overloaded: onnxruntime fp32 at 1 and 100/s: it serves at most 75 requests per second"


def test_load_chart_has_a_series_for_each_batch_size_and_marks_overload():
    [chart] = map(serialize_chart, charts.LATENCY_BY_LOAD.build_charts(make_load_rows(), Limits()))
    assert "request_rate" not in chart["title"]
    assert [series["name"] for series in chart["series"]] == [f"onnxruntime fp32 threads=1 batch={n}" for n in (1, 8)]
    series = chart["series"][0]
    assert series["x"] == [10, 50, 100]
    assert series["y"] == [11, 51, None]
    assert series["p99"] == [33, 153, None]
    assert series["notes"] == {2: "overloaded: it serves at most 75 requests per second"}


def test_other_charts_omit_rows_under_load():
    chart_types = charts.LATEST_RESULT_CHART_TYPES
    titles = [chart_type.title for chart_type in chart_types if chart_type.build_charts(make_load_rows(), Limits())]
    assert titles == ["Latency under load"]


def test_figure_draws_median_p99_and_overloaded_rates():
    rows = make_load_rows()
    [chart] = charts.LATENCY_BY_LOAD.build_charts(rows, Limits())
    median, p99, overloaded, *_ = plots_draw.draw_load(chart, build_palette(rows)).axes[0].lines
    assert list(median.get_ydata()[:2]) == [11, 51]
    assert list(p99.get_ydata()[:2]) == [33, 153]
    assert list(overloaded.get_xdata()) == [100]
