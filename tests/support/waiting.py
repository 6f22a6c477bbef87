"""Polling with a timeout, for tests that observe another process."""

import time


def wait_until(condition, seconds=120):
    """Poll `condition` until it is truthy. Fail after `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"condition is still false after {seconds} s"
        time.sleep(0.05)


def wait_for_result(condition, process, seconds=300):
    """Poll `condition` and return its first truthy result. Fail if `process` exits first, or after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert process.poll() is None, f"process exited with code {process.returncode} before condition was true"
        assert time.monotonic() < deadline, f"condition is still false after {seconds} s"
        time.sleep(0.02)
    return result
