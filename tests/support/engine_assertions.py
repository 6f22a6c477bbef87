"""Assertions shared by the engine tests that run with and without a GPU."""

from benchmark.results.record import read_refusal


def assert_all_ok(frame):
    assert set(frame.status) == {"ok"}, list(frame.reason)


def run_rejected_command(run_command, working_directory, *flags):
    """Assert that `flags` exit 2 with a one-line error and write no results. Return stderr.

    The model path does not exist, so this also verifies that the error precedes model loading.
    """
    exit_code, stdout, stderr = run_command("-m", working_directory / "no-model", *flags)
    assert exit_code == 2, stderr
    assert stdout == "", stdout
    assert len(stderr.splitlines()) == 1, stderr
    assert not list(working_directory.rglob("*.csv"))
    assert all(map(read_refusal, working_directory.rglob("*.jsonl")))
    return stderr
