"""Entry point of `python -m benchmark`."""

import gc
import sys

from benchmark.cli import main, streams
from benchmark.core.garbage_collection import GC_THRESHOLD

if __name__ == "__main__":
    gc.set_threshold(GC_THRESHOLD)
    streams.wrap_standard_streams()
    exit_code = main(sys.argv[1:])
    gc.freeze()  # The interpreter's shutdown then skips its collections of every imported module.
    sys.exit(exit_code)
