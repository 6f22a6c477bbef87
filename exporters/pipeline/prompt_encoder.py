"""Convert a text or a chat to the prompt of a generative model."""

from .generation_settings import GenerationTaskSettings
from .request import EncodedRequest, Request, RequestError
from .text_encoder import TextEncoder, get_texts
from .truncation import tokenize_truncated


class PromptEncoder:
    def __init__(self, text_encoder: TextEncoder, settings: GenerationTaskSettings) -> None:
        self.text_encoder, self.max_positions = text_encoder, settings["max_positions"]
        self.has_encoder = settings["start_token"] is not None
        self.chat_template = None
        if settings["chat_template"] is not None:
            from .chat import ChatTemplate  # Only a chat model needs Jinja.

            self.chat_template = ChatTemplate(settings["chat_template"], settings["special_tokens"])

    def encode(self, request: Request, max_new_tokens: int = 1) -> EncodedRequest:
        """Return one window. A prompt that fits the model is kept whole.

        A longer prompt of a decoder-only model loses its start, so that `max_new_tokens` fit after it.
        """
        text, is_chat = self._render_text(request)
        side = self.text_encoder.text_settings["truncation_side"] if self.has_encoder else "left"
        for reserved_count in (0,) if self.has_encoder else (1, min(max_new_tokens, self.max_positions // 2)):
            limit = self.max_positions - reserved_count
            limit = min(limit, self.text_encoder.options.max_tokens or limit)
            tokens, truncated = tokenize_truncated(self.text_encoder.tokenizer, [text], limit, side, not is_chat)
            if not truncated:
                break
        return EncodedRequest([self.text_encoder.make_window(tokens)], truncated)

    def _render_text(self, request: Request) -> tuple[str, bool]:
        """Return the prompt's text, and whether the chat template has already added the special tokens."""
        messages = request.messages
        if not messages:
            text, *other_texts = get_texts(request)
            if other_texts:
                raise RequestError("is a pair, and a prompt is a single text or a chat")
            text = self.text_encoder.get_prompt(request) + text
            if request.raw or not self.chat_template:
                return text, False
            messages = ({"role": "user", "content": text},)
        elif any(self.text_encoder.options.prompts):
            raise RequestError("is a chat, and --prompt is a prefix for plain texts only")
        if not self.chat_template:
            raise RequestError("is a chat, and this model has no chat template: pass a text")
        [text] = get_texts(Request((self.chat_template.render_prompt(messages),)))
        return text, True
