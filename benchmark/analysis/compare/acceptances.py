"""The file of accepted runs in a results directory. Each line is a JSON object, and lines are only appended."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path

from benchmark.core.errors import UsageError
from benchmark.results.file_io import create_file_lock, open_for_replace, require_writable

ACCEPTANCE_FILE_NAME = "accepted_runs.ndjson"


@dataclass(frozen=True)
class Acceptance:
    run_id: str
    time: str
    """When the run was accepted."""
    reason: str
    run_time: str = ""
    """When the run began, which orders the acceptance among the other runs if its record has been deleted."""

    def get_run_time(self) -> datetime | None:
        return datetime.fromisoformat(self.run_time).astimezone() if self.run_time else None


def read_acceptances(directories: Iterable[Path]) -> list[Acceptance]:
    """Return the acceptances in `directories`. A corrupt line raises UsageError, as it could change the baseline."""
    acceptances = []
    for path in (directory / ACCEPTANCE_FILE_NAME for directory in directories):
        for line_number, line in enumerate(_read_text(path).split("\n"), 1):
            try:
                acceptances += [_parse_line(line)] if line.strip() else []
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise UsageError(
                    f"{path} is damaged at line {line_number}: remove that line, and --accept again if necessary"
                ) from error
    return acceptances


def append_acceptance(directory: Path, acceptance: Acceptance) -> None:
    path = directory / ACCEPTANCE_FILE_NAME
    require_writable(path, "the accepted runs")
    with create_file_lock(path), open_for_replace(path) as stream:  # A kill or a full disk leaves no partial line.
        lines = [_read_text(path).rstrip("\n"), json.dumps(asdict(acceptance))]
        stream.writelines(f"{line}\n" for line in lines if line)


def _parse_line(line: str) -> Acceptance:
    values = json.loads(line)
    acceptance = Acceptance(
        str(values["run_id"]), *(str(values.get(key, "")) for key in ("time", "reason", "run_time"))
    )
    acceptance.get_run_time()
    return acceptance


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace")
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
