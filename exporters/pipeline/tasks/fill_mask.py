"""The predictions of a masked language model."""

from typing import Any, TypedDict

import numpy as np

from ..activations import compute_softmax
from ..request import Arrays, EncodedRequest, Response
from .text_task import TextTask

PREDICTION_COUNT = 5


class FillMaskSettings(TypedDict):
    mask_token: int | None
    pad_token: int | None
    """The tokenizer's, which is omitted from a prediction's `sequence`."""


class FillMaskTask(TextTask):
    def postprocess(self, encoded: EncodedRequest, outputs: list[Arrays]) -> Response:
        """Return `predictions` and `tags`, which pairs each token with the most probable token at its position.

        As in transformers' pipeline, `predictions` is a list for one mask, and a list of lists for several.
        """
        token_ids, logits = encoded.windows[0].inputs["input_ids"].tolist(), outputs[0]["logits"]
        mask_token = self.settings["task_settings"]["mask_token"]
        mask_indices = [index for index, token in enumerate(token_ids) if token == mask_token]
        predictions = [self._predict_mask(token_ids, index, logits[index], len(mask_indices)) for index in mask_indices]
        tags = [
            [piece, self.tokenizer.decode([predicted_token], skip_special_tokens=True)]
            for token, predicted_token in zip(token_ids, logits.argmax(-1).tolist())
            if (piece := self.tokenizer.decode([token], skip_special_tokens=token != mask_token))
        ]
        return {"predictions": predictions[0] if len(predictions) == 1 else predictions, "tags": tags}

    def _predict_mask(self, token_ids: list[int], index: int, logits: Any, mask_count: int) -> list[dict[str, Any]]:
        probabilities, pad_token = compute_softmax(logits), self.settings["task_settings"]["pad_token"]
        predictions = []
        for token in np.argsort(-probabilities)[:PREDICTION_COUNT].tolist():
            filled_ids = [other for other in (*token_ids[:index], token, *token_ids[index + 1 :]) if other != pad_token]
            predictions.append(
                {
                    "token_str": self.tokenizer.decode([token]),
                    "score": float(probabilities[token]),
                    "token": token,
                    "sequence": self.tokenizer.decode(filled_ids, skip_special_tokens=mask_count == 1),
                }
            )
        return predictions
