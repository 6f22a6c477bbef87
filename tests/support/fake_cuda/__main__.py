"""Run Python on the fake CUDA libraries: `python -m tests.support.fake_cuda --log calls.log -- -m benchmark -g`."""

import argparse
import os
import sys
from pathlib import Path

from tests.support.fake_cuda import get_environment

parser = argparse.ArgumentParser("python -m tests.support.fake_cuda", description=__doc__)
parser.add_argument("--log", type=Path, metavar="FILE", help="write the CUDA calls to FILE, overwriting it")
parser.add_argument("--no_cudnn", action="store_true", help="omit the fake cuDNN library")
parser.add_argument("--capability", type=int, default=90, help="the compute capability to report (default: 90)")
parser.add_argument("arguments", nargs="+", metavar="ARGUMENT", help="Python's arguments, after --")
options = parser.parse_args()
environment = get_environment(options.log, not options.no_cudnn, options.capability)
os.execve(sys.executable, [sys.executable, *options.arguments], environment)
