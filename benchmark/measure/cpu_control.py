"""The CPU control: the matrix multiplications of a few linear layers. Only the control worker imports this module."""

import itertools

import numpy as np
from threadpoolctl import ThreadpoolController

LAYERS_PER_CALL, STORED_LAYERS = 6, 48
"""Each call uses the next LAYERS_PER_CALL layers. STORED_LAYERS exceed the CPU caches, as a model's weights do."""
CONTROL_NAME = f"numpy {np.__version__}"
THREAD_POOLS = ThreadpoolController()
HIDDEN_SIZE = 768
# Allocated at import, so that each round's forked worker inherits them.
WEIGHTS = itertools.cycle(np.full((STORED_LAYERS, HIDDEN_SIZE, HIDDEN_SIZE), 1 / HIDDEN_SIZE, np.float32))


class CpuControlKernel:
    def __init__(self, token_count: int) -> None:
        self.activations = np.ones((2, token_count, HIDDEN_SIZE), np.float32)

    def run_layers(self) -> None:
        source, target = self.activations
        for weights in itertools.islice(WEIGHTS, LAYERS_PER_CALL):
            np.matmul(source, weights, out=target)
            source, target = target, source
