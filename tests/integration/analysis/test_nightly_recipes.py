"""The cron and CI recipes of docs/nightly.md, run by a shell as they are written.

`run_benchmark.sh` is replaced by a script that replays the output and exit code of an in-process `compare`.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.nightly_history import FAULTS, make_history, save_nights

GUIDE = (Path(__file__).parents[3] / "docs/nightly.md").read_text()
CRON_COMMANDS = re.findall(r"^0 \d+ \* \* \S+ (.*)$", GUIDE, re.MULTILINE)
WORKFLOW = yaml.safe_load(re.search(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)[1])
CI_COMMANDS = [step["run"] for step in WORKFLOW["jobs"]["nightly"]["steps"] if "run" in step]
SCRIPT = """#!/bin/sh
[ "$1" = sweep ] && exit "$SWEEP_EXIT_CODE"
[ "$1" = compare ] && [ "$2" -ef "$HOME/nightly" ] && [ "$3" -ef "$2" ] || exit 0
cat "$HOME/output.txt"
exit "$COMPARE_EXIT_CODE"
"""


@pytest.fixture
def run_recipes(run_command, working_directory):
    """Return the exit code and output of `compare`, and the exit codes of the cron jobs and of the CI job."""
    clone = working_directory / "benchmark"
    (clone / "csv").mkdir(parents=True)
    (clone / "csv/nightly").symlink_to(working_directory / "nightly")
    (clone / "run_benchmark.sh").write_text(SCRIPT)
    (clone / "run_benchmark.sh").chmod(0o755)

    def run_jobs(sweep_exit_code=0):
        exit_code, stdout, _ = run_command("compare", "nightly", "nightly")
        (working_directory / "output.txt").write_text(stdout)
        environment = os.environ | {
            "HOME": str(working_directory),
            "GITHUB_STEP_SUMMARY": "summary.md",
            "SWEEP_EXIT_CODE": str(sweep_exit_code),
            "COMPARE_EXIT_CODE": str(exit_code),
        }

        def run_shell(command):
            return subprocess.run(["sh", "-c", command], cwd=clone, env=environment, capture_output=True).returncode

        return exit_code, " ".join(stdout.split()), [*map(run_shell, CRON_COMMANDS), max(map(run_shell, CI_COMMANDS))]

    return run_jobs


@pytest.mark.parametrize("fault", FAULTS)
def test_recipes_fail_while_fault_lasts(run_recipes, working_directory, fault):
    get_options, expected_exit_code, phrase = FAULTS[fault]
    save_nights(make_history(get_options), working_directory / "nightly")
    exit_code, stdout, job_exit_codes = run_recipes()
    assert exit_code == expected_exit_code
    assert phrase in stdout
    assert "new: night-15 (" in stdout
    assert job_exit_codes == [1, 1, expected_exit_code]


def test_recipes_pass_after_accept_and_fail_after_refused_sweep(run_recipes, run_command, working_directory):
    nights = make_history(FAULTS["step"][0])[7:]
    save_nights(nights[:-1], working_directory / "nightly")
    assert run_command("compare", "nightly", "nightly", "--accept")[0] == 0
    save_nights(nights, working_directory / "nightly")
    header = {"type": "run", "format": 2, "run_id": "killed", "time": "2020-01-01 02:00:00+00:00"}
    Path("nightly/killed.jsonl").write_text(json.dumps(header, separators=(",", ":")) + "\n")
    assert run_recipes()[2] == [0, 0, 0]
    sweep_exit_code = run_command("-m", "m", "-b", "-1", "--output_dir", "nightly")[0]
    _, stdout, job_exit_codes = run_recipes(sweep_exit_code)
    assert "was refused" in stdout
    assert job_exit_codes == [1, 1, 3]
    assert run_command("report", "nightly", "--html", "page.html")[0] == 0
    assert "Inconclusive: a regression is neither shown nor ruled out" in Path("page.html").read_text()
