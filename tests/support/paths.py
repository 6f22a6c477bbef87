"""Paths in the repository that tests refer to."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
NO_CONTENTION_SITE = str(ROOT / "tests" / "support" / "no_contention")
"""PYTHONPATH entry whose sitecustomize.py makes workers report zero contention."""
RELEASE_FIXTURES = FIXTURES / "release_0.3.0"
"""A record, plan, comparison and bundle that release 0.2.0 wrote. See its README.md."""
