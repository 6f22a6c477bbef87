"""No command prints or saves a password, token or key. The Triton tests check that the server still receives it."""

import shutil
from pathlib import Path

import pytest

import benchmark
from benchmark.results import csvfile
from tests.support.factories import COLUMNS
from tests.support.paths import FIXTURES
from tests.support.records import convert_to_format_1
from tests.support.system_resources import reserve_closed_port


def dump_directory(directory):
    """Return one string with the path and content of every file under `directory`."""
    return repr([(path, path.is_file() and path.read_bytes()) for path in directory.rglob("*")])


@pytest.mark.parametrize(
    "command_line",
    [
        "--dry_run -m https://me:CANARY@host/m -e all --triton_url me:CANARY@host:1 --provider_options token=CANARY",
        "-m https://me:CANARY@host/m https://host/m?token=CANARY -s 8",
        "-m ./absent -e onnxruntime triton --triton_url 127.0.0.1:{port}/x@CANARY@ --provider_options api_key=CANARY",
        "--provider_options password=x,CANARY",
        "--provider_options key=CANARY key=CANARY2",
        "--token CANARY",
        "--token=CANARY",
        "--triton=http://me:CANARY@host",
        "-e http://me:CANARY@host",
        "-d https://me:CANARY@host/d.csv",
        "report https://me:CANARY@host/run.jsonl --html page.html",
        "sweep https://me:CANARY@host/s.toml",
    ],
)
def test_secret_in_argument_appears_in_no_output_or_file(run_command, working_directory, command_line):
    with reserve_closed_port() as port:
        result = run_command(*command_line.format(port=port).split())
    assert "canary" not in repr(result).lower()
    assert "canary" not in dump_directory(working_directory).lower()


@pytest.mark.parametrize("input_type", ["finished", "killed", "csv"])
def test_secret_saved_by_earlier_release_is_redacted_on_load(
    run_command, working_directory, tmp_path_factory, input_type
):
    input_path = Path(shutil.copy(FIXTURES / "record_v1.jsonl", tmp_path_factory.mktemp("format_1")))
    input_path.write_text(input_path.read_text().replace("this model takes", "refused token=CANARY: it takes"))
    rows = convert_to_format_1(input_path, triton_url="http://me:CANARY@host:1", provider_options="token=CANARY")
    if input_type == "killed":
        input_path.write_bytes(input_path.read_bytes()[:-20])
    elif input_type == "csv":
        input_path = input_path.with_suffix(".csv")
        csvfile.write_csv(input_path, list(COLUMNS), rows)
    results = [
        run_command("report", input_path, "--html", "page.html"),
        run_command("recommend", input_path, "--plan", "plan.yaml"),
    ]
    assert [exit_code for exit_code, _, _ in results] == [0, 0]
    frame = benchmark.load(input_path, samples=True)
    assert frame.status.value_counts().to_dict() == {"ok": 4, "skipped": 2}
    assert "CANARY" not in repr(results)
    assert "CANARY" not in dump_directory(working_directory)
    assert "CANARY" not in frame.to_csv()
