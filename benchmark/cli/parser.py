"""The argument parser class and the command list shared by all commands."""

import argparse
from typing import Any, NoReturn

from benchmark.core.errors import UsageError, format_suggestion
from benchmark.core.version import VERSION

COMMANDS = {
    "sweep": "run the grids in a TOML file",
    "compare": "find regressions against baseline results",
    "recommend": "select the Config to deploy",
    "tune": "find the fastest way to run one model, and bundle it",
    "report": "write results as an HTML page",
    "doctor": "show what this host can run",
}


class CommandParser(argparse.ArgumentParser):
    """An argument parser that raises a one-line UsageError instead of exiting."""

    def __init__(self, command: str, description: str, **parser_options: Any) -> None:
        super().__init__(f"python -m benchmark {command}".strip(), description=description, **parser_options)
        self.add_argument("--version", action="version", version=f"transformer-inference-benchmark {VERSION}")

    def error(self, message: str) -> NoReturn:
        flags = [flag for action in self._actions for flag in action.option_strings]
        if (unrecognized := message.removeprefix("unrecognized arguments: ")) == message or not unrecognized.strip():
            raise UsageError(message)
        argument = unrecognized.split()[0].partition("=")[0]  # Omit the value, which may be a secret, as in --token=X.
        raise UsageError(f"unrecognized argument: {argument}{format_suggestion(argument, [*flags, *COMMANDS])}")
