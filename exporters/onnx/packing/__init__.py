"""The pass behind `--batching packed`, after which a graph computes on the real tokens of a batch only."""
