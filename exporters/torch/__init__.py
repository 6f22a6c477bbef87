"""Preparation of a loaded model for PyTorch's engines and exporters."""
