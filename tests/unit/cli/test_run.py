"""The run command's exit code, and `--version`."""

import pytest

from benchmark import cli
from benchmark.cli.run import get_exit_code
from benchmark.core.status import Status
from tests.support.paths import ROOT


@pytest.mark.parametrize(
    ("statuses", "expected_exit_code"),
    [
        ("ok skipped", 0),
        ("skipped", 1),
        ("ok disturbed", 3),
        ("disturbed unsupported", 3),
        ("disturbed failed", 1),
        ("disturbed mismatch ok", 1),
    ],
)
def test_exit_code_depends_on_cell_statuses(statuses, expected_exit_code):
    assert get_exit_code(set(map(Status, statuses.split()))) == expected_exit_code


def test_version_flag_prints_the_newest_changelog_version(capsys):
    changelog = (ROOT / "CHANGELOG.md").read_text()
    expected_version = changelog.partition("\n## ")[2].split()[0]
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"transformer-inference-benchmark {expected_version}\n"
