"""Measure tuned bundles from text to result, beside sentence-transformers and under MLPerf LoadGen."""
