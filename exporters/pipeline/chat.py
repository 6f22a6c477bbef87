"""Render chat messages with a checkpoint's Jinja template, as transformers' `apply_chat_template` does."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .request import RequestError

Message = Mapping[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Synonyms in a message, in order of precedence. Templates read one of the first two."""
END_MARKER = "END_OF_FINAL_MESSAGE"


class ChatTemplate:
    """A template in Jinja's sandbox, because a checkpoint's files are not trusted to run code."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _format_json
        functions = {"raise_exception": _reject_messages, "strftime_now": _format_current_time}
        self.source = source
        self.template = environment.from_string(source, {**special_tokens, **functions})

    def render_prompt(self, messages: Sequence[Message]) -> str:
        """Return the text that the model continues: a new assistant turn, or a final assistant message left open."""
        messages = [_normalize_message(message, index) for index, message in enumerate(messages)]
        *history, final_message = messages
        if final_message["role"] != "assistant":
            return self.render_messages(messages, add_generation_prompt=True)
        if not isinstance(content := final_message.get("content"), str):
            raise RequestError('ends with an assistant message whose "content" is not a string')
        # The space after the marker shows whether the template trims the end of a message.
        text = self.render_messages([*history, {**final_message, "content": f"{content}{END_MARKER} "}], False)
        prompt, marker, remainder = text.rpartition(END_MARKER)
        if not marker:
            raise RequestError("ends with an assistant message that the chat template omits, so it cannot be continued")
        return prompt if remainder.startswith(" ") else prompt.rstrip()

    def render_messages(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        try:
            return self.template.render(
                messages=messages, add_generation_prompt=add_generation_prompt, tools=None, documents=None
            )
        except (TemplateError, TypeError, ValueError) as error:
            # A template can build its error message from the messages. Only a literal of the template is safe to show.
            cause = str(error) if str(error) and str(error) in self.source else type(error).__name__
            raise RequestError(f"has messages that the model's chat template rejects: {cause}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's tokens for training. It does not change the text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.expect("name:generation")
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _normalize_message(message: Message, index: int) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f'has no "role" in messages[{index}]: expected an object with "role" and "content"')
    fields = {key: value for key, value in message.items() if value is not None}
    if reasoning := [fields[key] for key in REASONING_KEYS if key in fields]:
        fields["reasoning_content"] = reasoning[0]
        fields.setdefault("thinking", reasoning[0])
    return fields


def _format_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replace Jinja's `tojson` filter, which escapes HTML characters and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _format_current_time(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _reject_messages(reason: str) -> NoReturn:
    raise TemplateError(reason)
