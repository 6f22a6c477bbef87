"""Presentation of results: terminal tables, JSON, plots and the HTML report."""
