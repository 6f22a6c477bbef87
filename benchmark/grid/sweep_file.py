"""Parsing of TOML sweep files."""

import contextlib
import tomllib
from pathlib import Path
from typing import Any

from benchmark.core.errors import UsageError
from benchmark.core.options import get_option_fields
from benchmark.core.sweep import OutputOptions, Sweep
from benchmark.grid.options import LOCATION_OPTIONS, build_sweep

TOP_LEVEL_OPTIONS = {option_field.name for option_field in get_option_fields(OutputOptions)}
TOP_LEVEL_OPTIONS |= {"resume", "cluster", "dry_run", "baseline_python", "threshold"}


def read_sweeps(path: Path, flags: dict[str, Any]) -> list[Sweep]:
    """Return one Sweep per `[[run]]` table in `path`, or a single Sweep if it has none. `flags` override the file."""
    try:
        if not (top_level := _normalize_keys(tomllib.loads(path.read_text("utf-8-sig")))):
            raise UsageError("it sets no option")
        tables = top_level.pop("run", [{}])
        if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise UsageError("write each run as a [[run]] table")
        tables = [_normalize_keys(table) for table in tables]
        if misplaced := TOP_LEVEL_OPTIONS & {key for table in tables for key in table}:
            raise UsageError(f"{min(misplaced)} is a top-level option: move it above the first [[run]]")
        return [build_sweep(top_level | table | flags) for table in tables]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8: save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from error


def read_location_options(path: Path) -> dict[str, Any]:
    """Return the LOCATION_OPTIONS in `path`. Each line is parsed alone, so the rest of the file can be invalid."""
    options: dict[str, Any] = {}
    for line in path.read_text("utf-8-sig", errors="replace").splitlines():
        with contextlib.suppress(tomllib.TOMLDecodeError):
            options = _normalize_keys(tomllib.loads(line)) | options
    return {name: options[name] for name in LOCATION_OPTIONS if name in options}


def _normalize_keys(table: dict[str, Any]) -> dict[str, Any]:
    lowercased = {key.lower(): value for key, value in table.items()}
    if len(lowercased) < len(table):
        raise UsageError("a key is specified twice, in different letter case")
    return lowercased
