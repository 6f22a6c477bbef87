"""Workloads: the timed step and the validation of its outputs."""
