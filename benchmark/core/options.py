"""Option declarations, and validation of values from flags, sweep files and Python calls."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar

from benchmark.core.errors import UsageError, format_suggestion
from benchmark.core.redaction import (
    RedactedString,
    get_unredacted,
    needs_secret,
    redact_message,
    redact_option,
    redact_plugin_option,
)

PATH_METAVARS = ("DIR", "FILE", "PATH", "RECORD", "PYTHON")
"""Metavars of path options. Their `~` is expanded here, as no shell does so for a sweep file or a Python call."""


@dataclass(frozen=True)
class Option:
    group: str
    """The title of the option's section in `--help`."""
    kind: type
    help: str
    short: str = ""
    many: bool = False
    """Whether the option accepts a list."""
    bare: tuple[Any, ...] | None = None
    """The value of the flag when it is passed without arguments."""
    choices: tuple[Any, ...] = ()
    limits: tuple[float, float] = (-math.inf, math.inf)
    metavar: str | None = None
    is_verbatim: bool = False
    """Whether the value is model input, which is not normalized and may be empty or contain line breaks."""
    is_public: bool = False
    """Whether a plug-in's string can be saved in clear. Numbers, switches, `choices` and paths always are."""
    is_repeatable: bool = False
    """Whether a repeated flag extends the list. Otherwise the last one replaces it."""

    @property
    def may_hold_secret(self) -> bool:
        is_declared_harmless = self.is_public or self.is_verbatim or self.choices or self.metavar in PATH_METAVARS
        return self.kind is str and not is_declared_harmless

    def validate_value(self, name: str, value: Any) -> Any:
        """Return the normalized `value` of the option `name`. Raise UsageError if it is invalid."""
        if not self.many:
            return self._validate_scalar(name, value)
        if value is True and self.bare is not None:
            return self.bare
        values = list(value) if hasattr(value, "__iter__") and not isinstance(value, str | dict) else [value]
        if not values and self.bare is None:
            raise UsageError(f"--{name} needs at least one value")
        validated = [self._validate_scalar(name, element) for element in values]
        if len(set(validated)) < len({get_unredacted(element) for element in validated}) and needs_secret(name):
            raise UsageError(f"--{name} has values that differ only in a secret, so results cannot distinguish them")
        return tuple(dict.fromkeys(validated)) or self.bare

    def _validate_scalar(self, name: str, value: Any) -> Any:
        if self.is_verbatim and isinstance(value, str):
            return str(value)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if hasattr(value, "item"):  # A NumPy scalar.
            value = value.item()
        if self.kind is float and type(value) is int:
            value = float(value)
        if isinstance(value, str):
            value = self._normalize_string(name, value)
        if (str if isinstance(value, str) else type(value)) is not self.kind or value == "":
            expected_type = {str: "a string", int: "an integer", float: "a number", bool: "true or false"}[self.kind]
            raise UsageError(f"--{name} takes {expected_type}, not {redact_message(repr(value))}")
        if min(get_unredacted(str(value))) < " ":
            remedy = "in a sweep file, put a path with backslashes in single quotes"
            raise UsageError(f"--{name} has a control character in {value!r}: {remedy}")
        if self.choices:
            value = str(value).lower()
            if value not in self.choices:
                raise UsageError(
                    f"--{name} takes {', '.join(self.choices)}, not {value}{format_suggestion(value, self.choices)}"
                )
        minimum, maximum = self.limits
        if self.kind in (int, float) and not minimum <= value <= maximum:
            raise UsageError(f"--{name} must be between {minimum:,} and {maximum:,}, not {value}")
        return value

    def _normalize_string(self, name: str, value: str) -> str:
        if self.metavar not in PATH_METAVARS:
            return redact_option(name, value)
        if re.match(r"\w\w+://", value):
            raise UsageError(f"--{name} takes a path on this host, not a URL")
        return os.path.expanduser(value)  # noqa: PTH111  Path would also normalize the rest of the value.


def option(group: str, kind: type, default: Any, help: str, **details: Any) -> Any:
    """Return a dataclass field that is also a flag, a sweep file key and a keyword argument.

    If `default` is a tuple, the option accepts a list.
    """
    details.setdefault("many", isinstance(default, tuple))
    return field(default=default, metadata={"option": Option(group, kind, help, **details)})


def define_switch(group: str, help: str, **option_keywords: Any) -> Any:
    """Return a boolean option with the default False."""
    return option(group, bool, False, help, **option_keywords)


def get_option_declaration(option_field: Field[Any]) -> Option:
    return option_field.metadata["option"]


@dataclass(frozen=True)
class Options:
    """A group of options. Construction validates and normalizes the values."""

    mutually_exclusive: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """Sets of option names. At most one option of each set may be specified."""
    unsupported_flags: ClassVar[Mapping[str, str]] = {}
    """Maps each unsupported upstream flag to the reason why it cannot work as documented."""

    def __post_init__(self) -> None:
        for option_field in get_option_fields(self):
            if (value := getattr(self, option_field.name)) is not option_field.default:
                name, declaration = option_field.name, get_option_declaration(option_field)
                if not type(self).__module__.startswith("benchmark.") and declaration.may_hold_secret:
                    value = _redact_plugin_values(name, value, option_field.default)
                self._set_frozen_field(name, declaration.validate_value(name, value))
        for names in self.mutually_exclusive:
            if len(specified_flags := [f"--{name}" for name in names if getattr(self, name)]) > 1:
                raise UsageError(f"{' and '.join(specified_flags)} cannot be used together")

    def _set_frozen_field(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def get_non_default_values(self) -> dict[str, Any]:
        """Return the options whose values differ from their defaults, by name."""
        defaults = {option_field.name: option_field.default for option_field in get_option_fields(self)}
        return {name: value for name, default in defaults.items() if (value := getattr(self, name)) != default}

    def check_conflicts(self, sweep: Any, is_applicable: bool) -> None:
        """Raise UsageError if these options conflict with the rest of `sweep`.

        `is_applicable` is whether one of the sweep's engines accepts this group.
        """

    def uses_cuda(self) -> bool:
        """Return whether these options select CUDA for an engine, in which case the other engines also use it."""
        return False


def _redact_plugin_values(name: str, value: Any, default: Any) -> Any:
    """Redact each string in the plug-in option's `value`, except a `default`, which is in the plug-in's source."""
    if isinstance(value, str | os.PathLike):
        is_default = value in (default if isinstance(default, tuple) else (default,))
        return value if is_default or value == "" else redact_plugin_option(name, os.fspath(value))
    is_list = hasattr(value, "__iter__") and not isinstance(value, dict | bytes)
    return [_redact_plugin_values(name, element, default) for element in value] if is_list else value


def get_option_fields(group: Any) -> list[Field[Any]]:
    return [group_field for group_field in fields(group) if "option" in group_field.metadata]


def serialize_combinations(groups: Iterable[Options]) -> list[str]:
    """Return a JSON object string per combination of option values in `groups`, or [""] if there are no options."""
    axes = {}
    for group in groups:
        for option_field in get_option_fields(group):
            value = getattr(group, option_field.name)
            axes[option_field.name] = (value or [None]) if get_option_declaration(option_field).many else [value]
    serialized: list[str] = []
    for values in itertools.product(*axes.values()):
        redacted_json = json.dumps(dict(zip(axes, values))) if axes else ""
        unredacted_json = json.dumps(dict(zip(axes, map(get_unredacted, values))))
        serialized.append(
            RedactedString.from_values(redacted_json, unredacted_json)
            if any(isinstance(value, RedactedString) for value in values)
            else redacted_json
        )
    return serialized
