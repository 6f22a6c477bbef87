"""One forward pass of a causal language model."""

from ..request import Arrays, EncodedRequest, Response
from .text_task import TextTask


class NextTokenTask(TextTask):
    def postprocess(self, encoded: EncodedRequest, outputs: list[Arrays]) -> Response:
        token = int(outputs[0]["logits"][-1].argmax())
        return {"next_token": self.tokenizer.decode([token], skip_special_tokens=True)}
