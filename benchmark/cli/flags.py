"""Generation of argparse flags from the option declarations."""

import argparse
from collections.abc import Callable
from dataclasses import Field
from typing import Any

from benchmark.core.options import get_option_declaration, get_option_fields
from benchmark.core.sweep import DATA, ENGINE, GRID, MODEL, OUTPUT, RUN, TIMING
from benchmark.grid.options import LOCATION_OPTIONS, get_option_groups


def add_flags(parser: argparse.ArgumentParser, name_filter: Callable[[str], bool] = bool) -> None:
    """Add to `parser` a flag for each option that `name_filter` accepts.

    An omitted flag is absent from the parsed namespace, so that it does not override a sweep file.
    """
    sections = {title: parser.add_argument_group(title) for title in (MODEL, DATA, ENGINE, GRID, TIMING, OUTPUT, RUN)}
    for group in get_option_groups():
        for field in get_option_fields(group):
            option = get_option_declaration(field)
            if option.group not in sections:
                sections[option.group] = parser.add_argument_group(option.group)
            if name_filter(field.name):
                names = filter(None, (option.short, f"--{field.name}"))
                sections[option.group].add_argument(*names, default=argparse.SUPPRESS, **_get_argument_keywords(field))
        for name in filter(name_filter, group.unsupported_flags):
            parser.add_argument(f"--{name}", action="store_true", default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def parse_output_flags(arguments: list[str]) -> dict[str, Any]:
    """Return the values of LOCATION_OPTIONS in `arguments`, even if other arguments are invalid."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in LOCATION_OPTIONS:
        parser.add_argument(f"--{name}", nargs="?", const=True)
    return vars(parser.parse_known_args(arguments)[0])


def _get_argument_keywords(field: Field[Any]) -> dict[str, Any]:
    option = get_option_declaration(field)
    help_text = option.help.replace("%(choices)s", ", ".join(option.choices))
    if option.kind is bool:
        return {"action": "store_true", "help": help_text.replace("%", "%%")}
    default = " ".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
    if default not in (None, ""):
        help_text += f" (default: {default})"
    metavar = option.metavar or "|".join(option.choices) or ("N" if option.kind is int else "X")
    keywords = {"type": option.kind, "metavar": metavar, "help": help_text.replace("%", "%%")}
    if option.many:
        keywords["nargs"] = "+" if option.bare is None else "*"
    if option.is_repeatable:
        keywords["action"] = "extend"
    return keywords


class FlagHelpFormatter(argparse.RawDescriptionHelpFormatter):
    """A help formatter that prints a flag's metavar once, instead of after each alias."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=38)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        if not action.option_strings or action.nargs == 0:
            return super()._format_action_invocation(action)
        invocation = f"{', '.join(action.option_strings)} {action.metavar}"
        return f"{invocation} ..." if action.nargs else invocation
