"""Checks and measurements that need an NVIDIA GPU. See `python -m perf.gpu_suite --help`."""
