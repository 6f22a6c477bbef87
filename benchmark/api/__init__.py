"""The Python API: `run`, `recommend` and `tune`."""
