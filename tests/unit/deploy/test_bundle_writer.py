"""Selection of the decision that a bundle is written for, its remeasurement, and the replacement of a bundle."""

from pathlib import Path
from types import SimpleNamespace

import pytest

import benchmark
from benchmark.analysis.limits import Limits
from benchmark.analysis.recommend import make_decisions
from benchmark.deploy.bundle import evidence, writer
from benchmark.deploy.bundle.readme import format_readme
from benchmark.deploy.bundle.replacement import replace_directory
from benchmark.engines import registry
from benchmark.engines.onnxruntime.providers import CPU, CUDA
from benchmark.grid.options import build_sweep
from exporters.data.dataset import Dataset
from tests.support.comparison import make_scored_row
from tests.support.factories import make_row

ORT = "onnxruntime"


def test_select_decision_prefers_dataset_results_then_latest_workload():
    later_run = {"datetime": "2027-02-01 10:00:00+00:00", "workload": "generate"}
    rows = [make_row(ORT, sequence_length=length) for length in (8, 16)] + [make_row(ORT, 50, **later_run)]
    assert writer._select_decision(make_decisions(rows, Limits())).choice is rows[-1]
    with pytest.raises(benchmark.UsageError, match="nothing is recommended for the latest"):
        writer._select_decision(make_decisions([*rows, make_scored_row(ORT, score_kept=0.5)], Limits()))


@pytest.mark.parametrize(("failure_count", "error_type"), [(1, OSError), (1, KeyboardInterrupt), (2, OSError)])
def test_failed_replacement_keeps_previous_bundle(tmp_path, monkeypatch, failure_count, error_type):
    """The first failure is the new bundle's rename, and the second is the restoration of the previous one."""
    for name in ("new", "out"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "bundle.json").write_text(name)
    errors, rename = [error_type()] * failure_count, Path.rename

    def rename_or_fail(source, target):
        if target == tmp_path / "out" and errors:
            raise errors.pop()
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", rename_or_fail)
    with pytest.raises(error_type):
        replace_directory(tmp_path / "new", tmp_path / "out")
    [settings_path] = tmp_path.glob("out/bundle.json" if failure_count == 1 else ".out.*/.previous/out/bundle.json")
    assert settings_path.read_text() == "out"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("engine", "overrides", "expected"),
    [
        (ORT, {"provider": CPU, "io_binding": True}, True),
        (ORT, {"provider": CUDA, "device": "cuda", "io_binding": False}, True),
        (ORT, {"provider": CUDA, "device": "cuda", "io_binding": True}, False),
        (ORT, {"provider": CUDA, "device": "cuda", "io_binding": False, "precision": "int4"}, False),
        ("openvino", {"compile_mode": "any_shape"}, True),
        ("openvino", {}, False),
        ("torch", {}, False),
    ],
)
def test_bundle_is_timed_again_unless_it_has_measured_session(engine, overrides, expected):
    row, entry = make_row(engine, **overrides), registry.get_entry(engine)
    job = SimpleNamespace(config=entry.get_bundle_config(row.config), artifact=None)
    assert evidence.is_as_measured(SimpleNamespace(entry=entry, job=job), row) == expected


def make_load_row(p99_ms=80.0, **overrides):
    values = {"data": "d.csv", "data_id": "abc", "batching": "arrival", "request_rate": 50.0, "test_times": 1000}
    return make_row(ORT, 20.0, **values | {"latency_99_percentile": p99_ms} | overrides)


def format_load_readme(served_row, limits):
    [decision] = make_decisions([make_load_row(data="`<b>d.csv")], limits)
    settings = writer._create_settings(decision, limits, decision.choice.config) | {"engine": {"threads": 1}}
    settings["evidence"]["load"] = evidence.describe_load(served_row, decision.choice)
    return format_readme(settings)


def test_readme_states_rate_and_p99_of_the_bundles_session():
    readme = format_load_readme(make_load_row(91.5), Limits(max_p99_ms=100))
    assert "At 50 requests a second, the median latency was 20 ms and the p99 was 91.5 ms (1,000 Poisson" in readme
    assert "rows from ` <b>d.csv`" in readme
    assert "the highest measured rate with a p99 within 100 ms" in readme


def test_readme_states_no_figure_that_was_not_measured():
    readme = format_load_readme(make_load_row(test_times=50), Limits())
    assert "too few requests for a p99" in readme
    assert "highest" not in readme
    assert "No request rate was measured" in format_load_readme(make_row(ORT), Limits(max_p99_ms=100))


def test_bundle_whose_session_exceeds_p99_limit_is_refused(monkeypatch):
    row, sweep = make_load_row(), build_sweep({})
    prepared = SimpleNamespace(job=SimpleNamespace(config=row.config), task=SimpleNamespace(shapes=(), sweep=sweep))
    monkeypatch.setattr(evidence, "measure_setups", lambda *_: {(): make_load_row(130.0)})
    with pytest.raises(benchmark.UsageError, match=r"as a bundle runs it .* p99 of 130 ms is over 100 ms"):
        evidence.measure_bundle(None, prepared, row, Limits(max_p99_ms=100), Dataset("d.csv", "abc"), None, None)
