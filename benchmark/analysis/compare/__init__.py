"""The regression gate: `benchmark.compare`."""
