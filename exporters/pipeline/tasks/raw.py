"""The task of a model whose outputs have no known interpretation."""

from ..request import Arrays, EncodedRequest, Response
from .base import SingleWindowTask


class RawTask(SingleWindowTask):
    def postprocess(self, encoded: EncodedRequest, outputs: list[Arrays]) -> Response:
        [window_outputs] = outputs
        return {name: value.tolist() for name, value in window_outputs.items()}
