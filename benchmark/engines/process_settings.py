"""Process-wide settings that can be read and restored."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple


class ProcessSetting(NamedTuple):
    """The getter and setter of one process-wide setting."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]

    @classmethod
    def from_attribute(cls, owner: Any, path: str) -> "ProcessSetting":
        """Return the setting for the attribute of `owner` at the dotted `path`."""
        *parents, name = path.split(".")
        for parent in parents:
            owner = getattr(owner, parent)
        return cls(partial(getattr, owner, name), partial(setattr, owner, name))

    @classmethod
    def from_environment_variable(cls, name: str) -> "ProcessSetting":
        """Return the setting for the environment variable `name`. The value None means unset."""

        def set_variable(value: str | None) -> None:
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

        return cls(partial(os.environ.get, name), set_variable)
