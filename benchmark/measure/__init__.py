"""The timing loop, the control, and measurement of memory, contention and the host."""
