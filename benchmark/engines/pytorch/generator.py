"""Generation in PyTorch eager."""

from benchmark.engines.base import Generator, Job
from benchmark.engines.pytorch.eager import TorchBase
from exporters.models.eager_decoder import EagerDecoder
from exporters.models.stages import DecoderWrapper


class EagerGenerator(EagerDecoder, TorchBase, Generator):
    wrapper: DecoderWrapper

    def __init__(self, job: Job) -> None:
        super(EagerDecoder, self).__init__(job)  # The engine's classes load the wrapper that EagerDecoder takes.
        super().__init__(self.wrapper, self.device, self.float_type)
