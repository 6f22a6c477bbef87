"""Recommendations and regression checks, computed from results."""
