"""Execution of a run: building artifacts, scheduling rounds and running them in worker processes."""
