"""The run record, and the tables derived from it."""
