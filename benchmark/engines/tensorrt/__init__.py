"""TensorRT, on its own runtime."""
