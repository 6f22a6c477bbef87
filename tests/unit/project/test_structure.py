"""Rules about the source that import-linter and mypy do not enforce."""

import ast
from collections import Counter

import benchmark
from benchmark.core.columns import Metric
from benchmark.core.config import DEFAULTS
from benchmark.core.status import Status
from benchmark.engines import registry
from benchmark.results.columns import FIXED_HEADER, get_detail_columns
from benchmark.results.row import BUILT_IN_COLUMNS
from tests.support.paths import FIXTURES, ROOT
from tests.support.source_trees import collect_string_literals, parse_sources

PUBLIC_NAMES = ["PlanWarning", "UsageError", "compare", "load", "load_plan", "recommend", "run", "tune"]
ALLOWED_ENGINE_NAMES = {
    "benchmark/core/config.py": {"torch"},  # The reference engine, which every result is validated against.
    "benchmark/results/upstream.py": {"onnxruntime", "tensorrt"},  # Values in upstream's files.
    "benchmark/results/columns.py": {"torch"},  # A column of upstream's fusion CSV.
    "benchmark/deploy/plan/reader.py": {"torch"},  # The library that loads every model.
}


def format_column_row(column):
    unit, direction = (column.unit, column.better) if isinstance(column, Metric) else ("", None)
    return f"| `{column.name}` | {unit} | {direction.value if direction else ''} | {column.text} |"


def test_package_exports_only_public_names():
    assert benchmark.__all__ == PUBLIC_NAMES
    for name in benchmark.__all__:
        assert callable(getattr(benchmark, name)), name


def test_engine_names_appear_only_in_engines_package():
    for path, literals in collect_string_literals().items():
        if path.startswith("benchmark/") and not path.startswith("benchmark/engines/"):
            assert literals & set(registry.BUILT_IN_ENGINES) == ALLOWED_ENGINE_NAMES.get(path, set()), path


def test_class_names_are_unique():
    trees = parse_sources().values()
    name_counts = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in name_counts.items() if count > 1] == []


def test_status_literals_appear_only_in_status_module():
    for path, literals in collect_string_literals().items():
        if path.startswith("benchmark/") and path != "benchmark/core/status.py":
            assert not literals & set(Status), path


def test_detail_columns_start_with_released_header():
    released_header = (FIXTURES / "header_0.2.0.csv").read_text().strip().split(",")
    assert list(get_detail_columns())[: len(released_header)] == released_header
    assert list(FIXED_HEADER) == released_header


def test_detail_columns_include_all_config_fields():
    assert set(DEFAULTS) < set(get_detail_columns())


def test_docs_column_table_matches_declarations():
    """To update the table in docs/results.md, paste the expected lines."""
    page = (ROOT / "docs/results.md").read_text()
    table = page.partition("|---|---|---|---|\n")[2].partition("\n\n")[0]
    assert table.splitlines() == [format_column_row(column) for column in BUILT_IN_COLUMNS.values()]
