"""The paths of a run's output files, and the check that they are writable."""

import itertools
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from benchmark.core.errors import UsageError
from benchmark.core.sweep import OutputOptions
from benchmark.results import csvfile
from benchmark.results.columns import FUSION_COLUMNS, SUMMARY_KEY_COLUMNS, get_detail_columns
from benchmark.results.file_io import create_file_lock, require_writable, resolve_path

IDENTIFYING_COLUMNS = {"fusion": "model_filename", "detail": "batch_size", "summary": "model_name"}
"""For each type of CSV, a column that it must have."""


def get_managed_columns(file_type: str) -> tuple[str, ...]:
    """Return the columns that this project writes in a CSV of `file_type`. Any other column is a user column."""
    summary_columns = (*SUMMARY_KEY_COLUMNS, csvfile.SHAPE_COLUMNS_PLACEHOLDER, "run_id", "variant", "datetime")
    return {"fusion": FUSION_COLUMNS, "detail": tuple(get_detail_columns()), "summary": summary_columns}[file_type]


@dataclass(frozen=True)
class OutputFiles:
    """The output paths of one run. The field names are keys of `files` in the record's header."""

    stamp: str
    record: Path
    fusion: Path
    detail: Path
    summary: Path

    @classmethod
    def from_options(cls, options: OutputOptions, stamp: str = "") -> "OutputFiles":
        def get_path(requested: str | None, file_type: str, suffix: str = "csv") -> Path:
            return Path(requested or Path(options.output_dir) / f"benchmark_{file_type}_{stamp}.{suffix}")

        if options.record and Path(options.record).exists():
            raise UsageError(f"--record {options.record} exists: name a new file, or finish that run with --resume")
        requested = {"fusion": options.fusion_csv, "detail": options.detail_csv, "summary": options.result_csv}
        return cls(
            stamp,
            get_path(options.record, "run", "jsonl"),
            **{file_type: get_path(requested[file_type], file_type) for file_type in requested},
        )

    @classmethod
    def reserve_paths(cls, options: OutputOptions) -> "OutputFiles":
        """Return paths that no other run uses. Creating the record file exclusively reserves them."""
        timestamp = datetime.now().strftime("%Y%m%d-%H%M%S")
        for attempt in itertools.count(1):
            files = cls.from_options(options, timestamp if attempt == 1 else f"{timestamp}-{attempt}")
            if any(path.exists() for path in files.get_csv_paths().values() if files.stamp in path.name):
                continue
            try:
                resolve_path(files.record).touch(exist_ok=False)
            except FileExistsError:
                continue
            return files
        raise AssertionError

    @property
    def profile(self) -> Path:
        return self.record.with_name(f"benchmark_profile_{self.stamp}.csv")

    def get_csv_paths(self) -> dict[str, Path]:
        return {file_type: getattr(self, file_type) for file_type in IDENTIFYING_COLUMNS}

    def validate_paths(self) -> None:
        """Raise UsageError if a file cannot be written or locked."""
        paths = {"record": self.record} | self.get_csv_paths()
        if len({resolve_path(path) for path in paths.values()}) < len(paths):
            raise UsageError("-f, -d, -r and --record must name different files")
        for file_type, path in paths.items():
            require_writable(path, f"the {file_type} file")
            try:
                create_file_lock(path)
            except OSError as error:
                raise UsageError(f"cannot lock the {file_type} file in {path.parent}: {error.strerror}") from error

    def validate_existing_csvs(self) -> None:
        """Raise UsageError if an existing CSV is malformed or of another type. It reads each of them in full."""
        for file_type, path in self.get_csv_paths().items():
            columns, _ = csvfile.read_for_rewrite(path, get_managed_columns(file_type)) if path.exists() else ([], [])
            if columns and (
                IDENTIFYING_COLUMNS[file_type] not in columns
                or (file_type == "summary" and IDENTIFYING_COLUMNS["detail"] in columns)
            ):
                raise UsageError(f"{path} is not a {file_type} CSV: name another file")
