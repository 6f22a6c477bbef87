"""The command-line interface. Each command is a module with `main(arguments) -> exit code`."""

import importlib
import sys

from benchmark.cli.parser import COMMANDS
from benchmark.core.errors import UsageError, format_one_line
from benchmark.core.redaction import redact_message


def main(arguments: list[str]) -> int:
    command, command_arguments = "run", arguments
    if arguments and arguments[0] in COMMANDS:
        command, *command_arguments = arguments
    try:
        return importlib.import_module(f"benchmark.cli.{command}").main(command_arguments)
    except UsageError as error:
        print(f"error: {redact_message(str(error))}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"error: {format_one_line(redact_message(str(error)))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
