"""Scheduling of rounds: worker groups, interleaving and profiling."""
