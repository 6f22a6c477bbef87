"""The command `python -m benchmark sweep FILE.toml [FLAGS]`."""

from pathlib import Path
from typing import Any

from benchmark.cli.flags import FlagHelpFormatter, add_flags, parse_output_flags
from benchmark.cli.parser import CommandParser
from benchmark.cli.run import run_sweeps
from benchmark.execution.run_start import record_early_refusal
from benchmark.grid.sweep_file import read_location_options, read_sweeps


def main(arguments: list[str]) -> int:
    description = "Runs the grids in a TOML file. Its keys are the long flag names, and flags override them."
    with record_early_refusal(lambda: _read_output_options(arguments)):
        parser = CommandParser(
            "sweep", description, usage="%(prog)s FILE.toml [FLAGS]", formatter_class=FlagHelpFormatter
        )
        parser.add_argument("file", type=Path, metavar="FILE.toml")
        add_flags(parser)
        flags = vars(parser.parse_args(arguments))
        sweeps = read_sweeps(flags.pop("file"), flags)
    return run_sweeps(sweeps)


def _read_output_options(arguments: list[str]) -> dict[str, Any] | None:
    """Return the options that locate the results of a refused command, or None if it has no sweep file and no flag."""
    flags = parse_output_flags(arguments)
    candidates = [argument for argument in arguments if argument.endswith(".toml")] + arguments[:1]
    path = next(filter(Path.is_file, map(Path, candidates)), None)
    return read_location_options(path) | flags if path else flags or None
