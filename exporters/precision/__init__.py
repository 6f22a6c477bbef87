"""Precision policy and quantization arithmetic that all back ends share."""
