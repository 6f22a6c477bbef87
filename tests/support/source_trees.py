"""Syntax trees of the project's source, for tests of its structure."""

import ast
import functools

from tests.support.paths import ROOT


@functools.cache
def parse_sources():
    """Return the syntax tree of each module in benchmark/ and exporters/, by path relative to ROOT."""
    return {
        path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
        for package in ("benchmark", "exporters")
        for path in sorted((ROOT / package).rglob("*.py"))
    }


@functools.cache
def collect_string_literals():
    """Return the set of string literals in each module of `parse_sources`."""
    return {
        path: {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        for path, tree in parse_sources().items()
    }
