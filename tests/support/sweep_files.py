"""The content of a sweep file that the unit and integration tests share."""

TWO_TABLE_SWEEP = """
engines = ["torch"]
sequence_lengths = [8]
num_threads = [1]
[[run]]
models = ["a"]
[[run]]
models = ["b"]
sequence_lengths = [16, 32]
"""
