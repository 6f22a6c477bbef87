"""Expansion of user options into the requested cells."""
