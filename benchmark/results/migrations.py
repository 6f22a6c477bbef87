"""Migration of the results of earlier releases to the current format. Stored files are never modified.

Earlier releases redacted fewer values, and results of releases up to 0.2.0 lack some columns. `Row`, which cannot
import this module, has the rest: `normalize_status`, the `QPS` fallback of `throughput`, and the `probe_ms` column.
"""

import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmark.core.config import CONFIG_COLUMNS, DEFAULTS, Config
from benchmark.core.redaction import (
    RedactedString,
    needs_secret,
    redact_message,
    redact_option,
    redact_secrets,
    redact_value,
)
from benchmark.results.columns import FIXED_HEADER
from benchmark.results.row import CELL_COLUMNS, ROUND_VARIANCE_REASON
from benchmark.results.run_state import Event, RunState
from exporters.spec import Device

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

UNREDACTED_FORMAT = 1
COLUMNS_IN_ALL_RELEASES = [name for name in FIXED_HEADER if name != "contention"]
STRING_OPTION_COLUMNS = [name for name, column in CONFIG_COLUMNS.items() if column.kind is str and name != "prompt"]
"""The options that can contain a secret. A prompt is model input, which a bundle must apply verbatim."""
MESSAGE_COLUMNS = ("reason", "note")
DERIVED_COLUMNS = ("host_gpus", "gpu", "noisy_reason")
"""The columns that `fill_derived_columns` writes."""
DERIVATION_COLUMNS = (*DERIVED_COLUMNS, "device", "noisy")
"""The columns that it reads."""


class RecordMigration:
    """Callable that migrates one event of a record that `may_hold_secrets`. Call it on every event in order."""

    def __init__(self) -> None:
        self.redacted_configs: dict[str, tuple[str, dict[str, Any]]] = {}
        """Maps the stored id of each Config that contains a secret to its redacted id and its stored fields."""

    def __call__(self, event: Event) -> Event:
        if event.get("variables"):
            event = event | {"variables": redact_value("variables", event["variables"])}
        if event["type"] == "run" and event["format"] == UNREDACTED_FORMAT:
            return event | {"sweeps": [_migrate_sweep(options) for options in event["sweeps"]]}
        if event["type"] == "plan" and (fields := redact_row(event["fields"])) != event["fields"]:
            self.redacted_configs[event["config"]] = Config.from_dict(fields).id, event["fields"]
            event = event | {"fields": fields}
        if "model" in event:
            event = event | {"model": redact_value("model_name", event["model"])}
        if event.get("config") in self.redacted_configs:
            redacted_id, stored_fields = self.redacted_configs[event["config"]]
            event = event | {"config": redacted_id}
            if "reason" in event:
                event["reason"] = redact_row(stored_fields | event)["reason"]
        return event


def may_hold_secrets(header: Event) -> bool:
    """Return whether the record with `header` needs `RecordMigration` and `redact_table`."""
    return header["format"] == UNREDACTED_FORMAT or "release" not in header


def redact_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `row` with the secrets in its options and messages redacted. `row` may lack columns."""
    redacted_row = dict(row)
    if row.get("variables"):
        redacted_row["variables"] = redact_value("variables", row["variables"])
    for name in STRING_OPTION_COLUMNS:
        if (value := row.get(name)) and (redacted_value := redact_value(name, value)) != value:
            redacted_row[name] = redacted_value
            secret = RedactedString.from_values(redacted_value, value)
            for column in filter(redacted_row.get, MESSAGE_COLUMNS):
                redacted_row[column] = redact_message(redact_secrets(redacted_row[column], secret))
    return redacted_row


def redact_table(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Return `columns`, the detail table at the end of a record, with secrets redacted."""
    option_names = [name for name in (*STRING_OPTION_COLUMNS, "variables") if name in columns]
    if all(redact_value(name, value) == value for name in option_names for value in set(columns[name]) if value):
        return columns
    names = (*option_names, *(name for name in MESSAGE_COLUMNS if name in columns))
    rows = [redact_row(dict(zip(names, values))) for values in zip(*(columns[name] for name in names))]
    return columns | {name: [row[name] for row in rows] for name in names}


def _migrate_sweep(options: dict[str, Any]) -> dict[str, Any]:
    """Redact the model names in `options`. A directory keeps the path string under which its cells were recorded."""
    if "models" not in options:
        return options
    names = [redact_option("models", name) for name in options["models"]]
    return options | {"models": [RedactedString.from_values(name, name) for name in names]}


def predates_checksum(table_event: Event) -> bool:
    """Return whether `table_event` was written by a release that stored no `crc32`."""
    return table_event.keys() == {"type", "columns"}


def add_unfinished_column(columns: dict[str, list[Any]], record_path: Path) -> dict[str, list[Any]]:
    """Return `columns` with `unfinished`. Up to 0.2.0 it was not stored, so it is derived from the `end` event."""
    if "unfinished" in columns:
        return columns
    with record_path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        has_ended = data.rfind(b'\n{"type":"end"') >= 0
    return columns | {"unfinished": [not has_ended] * len(columns["run_id"])}


def fill_derived_columns(table: dict[str, "np.ndarray"]) -> None:
    """Fill `host_gpus` and `noisy_reason` in place. Up to 0.2.0, `gpu` listed the host's GPUs in every row."""
    is_legacy_row = (table["host_gpus"] == "") & (table["gpu"] != "")
    table["host_gpus"][is_legacy_row] = table["gpu"][is_legacy_row]
    table["gpu"][is_legacy_row & (table["device"] != Device.CUDA.value)] = ""
    table["noisy_reason"][table["noisy"] & (table["noisy_reason"] == "")] = ROUND_VARIANCE_REASON


def add_missing_cell_columns(frame: "pd.DataFrame") -> "pd.DataFrame":
    """Return `frame` with the default value in each Config column that is newer than the release that loaded it."""
    return frame.assign(**{name: DEFAULTS[name] for name in CELL_COLUMNS if name not in frame})


def predates_model_defaults(header: Event) -> bool:
    """Return whether the run of `header` has format 1, whose Configs default to no task head and one input."""
    return header.get("format") == 1


def predates_blank_figures(run_state: RunState) -> bool:
    """Return whether only releases that blanked no figure wrote the run. Its rows are rebuilt as those showed them."""
    return not any("release" in event for event in (run_state.header, *run_state.hosts.values()))


def redact_plan_config(values: dict[str, Any]) -> dict[str, Any]:
    """Return a plan's Config `values` with their secrets redacted. Release 0.2.0 wrote them unredacted."""
    return values | {name: redact_option(name, value) for name, value in values.items() if needs_secret(name)}


def matches_plan_checkpoint(stored_identity: str, identity: str) -> bool:
    """Return whether a plan's `stored_identity` denotes `identity`.

    Plans up to 0.2.0 store only the part before "+", which omits a sentence-transformers model's modules.
    """
    return stored_identity in (identity, identity.partition("+")[0])
