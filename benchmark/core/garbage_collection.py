"""The garbage collector's setting in the command line's processes and in workers."""

GC_THRESHOLD = 50_000
"""Allocations between collections. Imports, exporters and compilers create millions of long-lived objects."""
