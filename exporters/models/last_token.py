"""Make a head that reads a row's last token select the same token in a padded batch as for the row alone."""

from typing import Any

import torch

from exporters.models.heads import can_generate

PLACEHOLDER_PAD_TOKEN = -1
"""For a classifier whose config has no pad token. No tokenizer returns it."""


def configure_classifier_padding(model: Any) -> int | None:
    """Return the id that padding must have for `model`'s head to skip it, or None if the head does not read ids.

    transformers' decoder classifiers ignore the attention mask: they read the last token that is not the config's
    `pad_token_id`, and reject a batch without one. Such a model is modified to accept `PLACEHOLDER_PAD_TOKEN`.
    """
    if not type(model).__name__.endswith("ForSequenceClassification"):
        return None
    if not hasattr(model, "score") and (model.config.is_encoder_decoder or not can_generate("AutoModel", model.config)):
        return None
    config, embedding = model.config.get_text_config(), model.get_input_embeddings()
    pad_token = getattr(config, "pad_token_id", None)
    if pad_token is None or not 0 <= pad_token < len(embedding.weight):
        config.pad_token_id = PLACEHOLDER_PAD_TOKEN
        embedding.register_forward_pre_hook(_replace_placeholder_tokens)
    return config.pad_token_id


def _replace_placeholder_tokens(embedding: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
    return arguments[0].masked_fill(arguments[0] == PLACEHOLDER_PAD_TOKEN, 0)


def is_end_token_classifier(model: Any) -> bool:
    """Return whether `model` classifies by the decoder's state at the last end token, as BART and T5 do."""
    return (
        type(model).__name__.endswith("ForSequenceClassification")
        and hasattr(model, "classification_head")
        and model.config.is_encoder_decoder
    )


def classify_by_end_token(model: Any, **inputs: Any) -> dict[str, torch.Tensor]:
    """Run `model` as its `forward` does, which rejects a batch whose rows have different numbers of end tokens."""
    outputs, input_ids = model.base_model(**inputs), inputs["input_ids"]
    positions = torch.ones_like(input_ids).cumsum(1)
    priorities = positions + (input_ids == model.config.eos_token_id) * positions[:, -1:]
    states = _gather_tokens(outputs.last_hidden_state, priorities * inputs.get("attention_mask", 1))
    return {
        "logits": model.classification_head(states[:, 0]),
        "encoder_last_hidden_state": outputs.encoder_last_hidden_state,
    }


def _gather_tokens(states: torch.Tensor, priorities: torch.Tensor) -> torch.Tensor:
    """Return each row's state at its highest value of `priorities`, with the shape [batch, 1, hidden]."""
    indices = priorities.to(torch.int32).argmax(1)
    return states.gather(1, indices[:, None, None].expand(-1, 1, states.shape[-1]))


def restrict_logits_to_last_token(model: Any) -> None:
    """Modify the causal language model `model` to compute the logits of only each row's last unmasked token."""
    model.get_decoder().register_forward_hook(_select_last_hidden_state, with_kwargs=True)


def _select_last_hidden_state(decoder: torch.nn.Module, arguments: Any, keywords: dict[str, Any], output: Any) -> Any:
    states, mask = output.last_hidden_state, keywords.get("attention_mask")
    output.last_hidden_state = states[:, -1:] if mask is None else _gather_tokens(states, mask.cumsum(1) * mask)
    return output
