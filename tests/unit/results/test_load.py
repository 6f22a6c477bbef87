"""`benchmark.load` on records, detail CSVs and upstream's CSVs."""

import csv
import io
import re
import shutil

import numpy as np
import pandas as pd
import pytest

import benchmark
from benchmark.core.config import Config
from benchmark.results import csvfile, record, tables
from benchmark.results.aggregation import build_detail_rows
from benchmark.results.columns import UPSTREAM_COLUMNS
from benchmark.results.frame import to_frame
from benchmark.results.output_files import OutputFiles
from benchmark.results.row import CELL_COLUMNS
from tests.support.factories import COLUMNS, make_row
from tests.support.paths import FIXTURES

RECORD_PATH = FIXTURES / "record_v1.jsonl"
INTERVAL_COLUMNS = ["ci_low_ms", "ci_high_ms", "noisy_reason"]
HEADER = ",".join(UPSTREAM_COLUMNS) + "\n"
ORT_ROW = "onnxruntime,1.32.0,,cpu,int8,by_script,True,gpt2,1,2,1,8,,2027-01-25 08:40:12.5,100,80,12.50,0.02,13,14,15\n"
TORCH_ROW = "torch,2.13.0,NA,cpu,fp32,,,gpt2,1,2,1,8,,2027-01-25 08:41:12.123456,100,40.00,25.00,0.00,26,27,28\n"


def write_tables(output_directory):
    """Write the three CSVs of RECORD_PATH, and return the path of the detail CSV."""
    run_state = record.read_run_state(RECORD_PATH)
    paths = [output_directory / f"{table_name}.csv" for table_name in ("fusion", "detail", "summary")]
    output_files = OutputFiles("stamp", RECORD_PATH, *paths)
    tables.write_tables(output_files, run_state, build_detail_rows(run_state))
    return output_files.detail


def convert_to_decimal_comma(text):
    """Return the CSV text with semicolon delimiters and decimal commas."""
    buffer = io.StringIO()
    rows = [[re.sub(r"^(\d+)\.([\de-]+)$", r"\1,\2", value) for value in row] for row in csv.reader(io.StringIO(text))]
    csv.writer(buffer, delimiter=";").writerows(rows)
    return buffer.getvalue()


def test_load_reads_complete_and_truncated_format_1_record(tmp_path):
    frame = benchmark.load(RECORD_PATH)
    assert list(frame) == list(COLUMNS)
    assert frame.status.value_counts().to_dict() == {"ok": 4, "skipped": 2}
    assert set(frame.engine) == {"onnxruntime", "torch"}
    assert list(frame[frame.status == "ok"].test_times) == [6] * 4
    truncated_path = tmp_path / "killed"
    truncated_path.write_bytes(RECORD_PATH.read_bytes()[:-20])
    replayed_frame = benchmark.load(truncated_path)
    pd.testing.assert_frame_equal(replayed_frame.drop(columns=INTERVAL_COLUMNS), frame.drop(columns=INTERVAL_COLUMNS))
    # The stored value is returned, although that interval excludes the last round's median.
    assert frame.ci_high_ms[0] == pytest.approx(0.033849, rel=1e-4)
    assert replayed_frame.ci_high_ms[0] >= float(frame.round_medians_ms[0].split()[-1])


def test_load_migrates_gpu_to_host_gpus_and_keeps_gpu_only_on_cuda_rows(tmp_path):
    rows = [make_row(device=device, gpu="A100 (driver 1)") for device in ("cpu", "cuda")]
    legacy_columns = [name for name in COLUMNS if name != "host_gpus"]
    path = tmp_path / "legacy.csv"
    csvfile.write_csv(path, legacy_columns, [{name: row[name] for name in legacy_columns} for row in rows])
    frame = benchmark.load(path)
    assert frame.gpu.tolist() == ["", "A100 (driver 1)"]
    assert frame.host_gpus.tolist() == ["A100 (driver 1)"] * 2


def test_load_returns_key_columns_that_support_groupby_and_rebuild_configs(tmp_path):
    expected_ids = set(record.read_run_state(RECORD_PATH).configs)
    for source in (RECORD_PATH, write_tables(tmp_path)):
        frame = benchmark.load(source)
        assert frame.groupby([*CELL_COLUMNS, "run_id", "host", "status"]).ngroups == len(frame)
        assert {Config.from_dict(row).id for _, row in frame.iterrows()} == expected_ids


def test_load_returns_same_frame_for_csv_and_record(tmp_path):
    events_path = tmp_path / "events.jsonl"
    events_path.write_text("".join(RECORD_PATH.read_text().splitlines(keepends=True)[:-1]))
    pd.testing.assert_frame_equal(benchmark.load(write_tables(tmp_path)), benchmark.load(events_path), rtol=1e-5)


def test_load_deduplicates_runs_in_directory_and_prefers_record(tmp_path):
    directory = tmp_path / "résultats 1"
    (directory / "nested").mkdir(parents=True)
    write_tables(directory)
    shutil.copy(RECORD_PATH, directory / "z.jsonl")
    (directory / "nested" / "upstream.csv").write_text(HEADER + ORT_ROW)
    (directory / "other.csv").write_text("a,b\n1,2\n")
    (directory / "killed_at_start.jsonl").touch()
    frame = benchmark.load([directory, RECORD_PATH], str(directory))
    pd.testing.assert_frame_equal(frame, benchmark.load(RECORD_PATH), check_exact=True)
    assert to_frame(frame) is frame


def test_load_returns_samples_consistent_with_count_and_mean():
    frame = benchmark.load(RECORD_PATH, samples=True)
    assert list(frame.samples_ms.map(len)) == list(frame.test_times.fillna(0))
    ok_rows = frame[frame.status == "ok"]
    assert list(ok_rows.samples_ms.map(np.mean)) == pytest.approx(list(ok_rows.average_latency_ms))


def test_load_returns_same_upstream_rows_before_and_after_append(tmp_path):
    path = tmp_path / "detail.csv"
    path.write_text(HEADER + ORT_ROW + TORCH_ROW + HEADER + ORT_ROW.replace("12.50", "13.50"))
    frame = benchmark.load(path)
    assert set(frame.status) == {"unchecked"}
    assert list(frame.latency_variance) == [20, 0, 20]
    assert list(frame.groupby("run_id", sort=False).size()) == [2, 1]
    fields = {"provider": "CPUExecutionProvider", "recipe": "per_tensor", "optimizer": "by_script", "io_binding": True}
    assert Config.from_dict(frame.iloc[0]) == Config("gpt2", "onnxruntime", precision="int8", threads=2, **fields)
    assert Config.from_dict(frame.iloc[1]) == Config("gpt2", "torch", threads=2)
    write_tables(tmp_path)
    pd.testing.assert_frame_equal(benchmark.load(path)[:3], frame)
    assert len(benchmark.load(path, RECORD_PATH)) == 9


@pytest.mark.parametrize(("stored", "expected"), [("True", "by_script"), ("False", "no_opt"), ("by_ort", "by_ort")])
def test_load_converts_optimizer_of_oldest_upstream_format(tmp_path, stored, expected):
    (tmp_path / "a.csv").write_text(HEADER + ORT_ROW.replace("by_script", stored) + TORCH_ROW)
    assert benchmark.load(tmp_path / "a.csv").optimizer.tolist() == [expected, ""]


@pytest.mark.parametrize(
    "text",
    [
        HEADER.replace("threads,", "") + ORT_ROW.replace("gpt2,1,2", "gpt2,1"),
        HEADER + ORT_ROW.replace("gpt2,1,2", "gpt2,1,-1"),
    ],
)
def test_load_returns_0_threads_when_thread_count_is_unknown(tmp_path, text):
    (tmp_path / "detail.csv").write_text(text)
    assert benchmark.load(tmp_path / "detail.csv").threads.tolist() == [0]
    assert benchmark.load(write_tables(tmp_path)).threads[0] == 0


@pytest.mark.parametrize("has_table_event", [True, False])
def test_load_marks_format_1_record_without_end_event_as_unfinished(tmp_path, has_table_event):
    *events, _end_event, table_event = RECORD_PATH.read_text().splitlines(keepends=True)
    (tmp_path / "stopped.jsonl").write_text("".join([*events, table_event] if has_table_event else events))
    assert benchmark.load(tmp_path / "stopped.jsonl").unfinished.all()
    assert not benchmark.load(RECORD_PATH).unfinished.any()


@pytest.mark.parametrize(
    "reformat_csv",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "Nightly results\n\n" + text.replace("\n", "\n,,,\n\n"),
        lambda text: text.replace(text.split("\n")[0], text.split("\n")[0].title().replace("_", " ")),
        lambda text: text.replace("True", "TRUE").replace("False", "FALSE").replace(",fp32,", ",FP32,"),
        convert_to_decimal_comma,
    ],
)
def test_load_returns_same_frame_after_spreadsheet_reformatting(tmp_path, reformat_csv):
    original_path, reformatted_path = write_tables(tmp_path), tmp_path / "reformatted.csv"
    reformatted_path.write_bytes(reformat_csv(original_path.read_text("utf-8")).encode())
    pd.testing.assert_frame_equal(benchmark.load(reformatted_path), benchmark.load(original_path))


@pytest.mark.parametrize("date", ["25/01/2027 08:40:12", "1/25/2027 8:40:12 AM", "25.01.2027 08:40:12"])
def test_load_parses_locale_date_formats(tmp_path, date):
    (tmp_path / "a.csv").write_text(HEADER + ORT_ROW)
    (tmp_path / "b.csv").write_text(HEADER + ORT_ROW.replace("2027-01-25 08:40:12.5", date))
    assert benchmark.load(tmp_path / "b.csv").datetime[0] == benchmark.load(tmp_path / "a.csv").datetime[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + ORT_ROW.replace("2027-01-25", "01/02/2027"), "day or the month first"),
        (HEADER + ORT_ROW.replace("2027-01-25 08:", ""), "is not a date"),
        (HEADER + ORT_ROW.replace("12.50", '"1,250"'), "average_latency_ms holds '1,250'"),
        (HEADER + ORT_ROW.replace("12.50", "12,50"), "line 2: a value has no column name"),
        ((HEADER + ORT_ROW).replace(",", ";").replace("12.50", "1.250").replace("0.02", "0,02"), "both 0,02 and 1.250"),
        (HEADER + ORT_ROW.replace("gpt2", ""), "no model_name"),
        ((HEADER + ORT_ROW).encode("utf-16"), "not UTF-8"),
        ("model_name,engine,b1_s8\nm,torch,1\n", "not a detail CSV"),
        ("a,b\n1,2\n", "not a results CSV"),
        ('{"type":"run","format":99}\n', "upgrade"),
    ],
)
def test_load_error_names_cause_when_file_is_malformed(tmp_path, content, message):
    path = tmp_path / "results.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(benchmark.UsageError, match=message):
        benchmark.load(path)


def test_load_raises_when_source_is_empty_missing_or_not_a_path(tmp_path):
    for source, message in ((tmp_path, "no record or detail CSV"), (tmp_path / "x", "does not exist"), (3, "not int")):
        with pytest.raises(benchmark.UsageError, match=message):
            benchmark.load(source)


@pytest.mark.parametrize("model_name", ["=1+1", "@x", "-x", "'=x", 'a,"b"\nc', "é ü"])
def test_write_csv_escapes_formulas_and_read_csv_restores_them(tmp_path, model_name):
    path = tmp_path / "a.csv"
    csvfile.write_csv(path, ["model_name", "engine"], [{"model_name": model_name, "engine": "torch"}])
    assert pd.read_csv(path).model_name[0][0] not in "=+-@"
    assert csvfile.read_csv(path)[1] == [{"model_name": model_name, "engine": "torch"}]


@pytest.mark.parametrize(
    ("preamble", "expected_titles"), [("Run 7, réglé;;\n\n", ["Run 7, réglé;;\n\n"]), (",,\n", []), ("", [])]
)
def test_write_tables_moves_title_of_existing_csv_to_sidecar_file(tmp_path, preamble, expected_titles):
    (tmp_path / "detail.csv").write_text(preamble + HEADER + ORT_ROW, "utf-8-sig", newline="\r\n")
    for _ in range(2):
        assert len(pd.read_csv(write_tables(tmp_path))) == 7
    assert [path.read_text("utf-8") for path in tmp_path.glob("*.title.txt")] == expected_titles
