"""Locate, identify and load checkpoints and ONNX files."""
