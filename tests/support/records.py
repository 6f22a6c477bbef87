"""Read the events of a record, and convert a record to the format of release 0.2.0."""

import json

from benchmark.core.config import Config
from benchmark.results import table_line
from benchmark.results.aggregation import build_detail_rows
from benchmark.results.run_state import RunState
from tests.support.factories import COLUMNS


def read_events(path, kind):
    """Return the events of type `kind`. Another process may be writing `path`, so an unterminated line is ignored."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if event["type"] == kind]


def convert_to_format_1(path, **fields):
    """Rewrite a single-Sweep record in format 1, with the Config `fields` unnormalized. Return its detail rows."""
    header, *events = [json.loads(line) for line in path.read_bytes().splitlines()]
    options = {"models" if name == "model_name" else name: [value] for name, value in fields.items()}
    if "triton_url" in fields:
        options["triton_url"] = fields["triton_url"]
    events = [header | {"format": 1, "sweeps": [header["sweeps"][0] | options]}, *events]
    config_ids, run_state = {}, RunState()
    for event in events:
        if event["type"] == "plan":
            event["fields"] |= fields
            event["facts"].pop("asked", None)
            config_ids[event["config"]] = Config.from_dict(event["fields"]).id
        if "config" in event:
            event["config"] = config_ids[event["config"]]
        run_state.apply_event(event)
    rows = [row.to_dict() for row in build_detail_rows(run_state)]
    lines = [json.dumps(event).encode() for event in events if event["type"] != "table"]
    table = {"type": "table", "columns": {name: [row[name] for row in rows] for name in COLUMNS}}
    lines.append(table_line.append_checksum(json.dumps(table, separators=(",", ":")).encode().removesuffix(b"}")))
    path.write_bytes(b"\n".join(lines) + b"\n")
    return rows
