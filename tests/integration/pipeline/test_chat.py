"""`ChatTemplate`, against transformers' `apply_chat_template`."""

import pytest

from exporters.pipeline.chat import ChatTemplate
from exporters.pipeline.request import RequestError
from tests.support.generative_models import CHAT_TEMPLATE, SPECIAL_TOKENS, make_byte_tokenizer

FEATURE_TEMPLATE = """{% set state = namespace(count=0) %}
{{ strftime_now("%Y") }} {{ tools is none }} {{ undefined_name is defined }}
{% for message in messages %}
    {% if message.role == "tool" %}{% continue %}{% endif %}
    {% set state.count = state.count + 1 %}
    {{ message.tool_calls | tojson(indent=1) if "tool_calls" in message }} {{ message.thinking }}
    {% generation %}{{ state.count }}: {{ message.content | trim }}{% endgeneration %}<end>
{% endfor %}
{% if add_generation_prompt %}next:{% endif %}
"""
QUESTION = {"role": "user", "content": " <é> & co \n", "tool_calls": None}
TOOL_CALL = {"role": "assistant", "reasoning": "Look it up.", "tool_calls": [{"z": "<é>", "a": 1}]}


@pytest.mark.parametrize("source", [CHAT_TEMPLATE, FEATURE_TEMPLATE], ids=["plain", "features"])
@pytest.mark.parametrize(
    "messages",
    [
        [QUESTION],
        [QUESTION, TOOL_CALL, {"role": "tool", "content": "4"}, QUESTION],
        [QUESTION, {"role": "assistant", "content": "It is "}],
    ],
)
def test_prompt_equals_apply_chat_template(source, messages):
    is_continued = messages[-1]["role"] == "assistant"
    expected = make_byte_tokenizer(chat_template=source).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=not is_continued, continue_final_message=is_continued
    )
    assert ChatTemplate(source, SPECIAL_TOKENS).render_prompt(messages) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ raise_exception('Invalid: ' + messages[0].content) }}", "TemplateError"),
        ("{{ messages[0].content + 1 }}", "TypeError"),
        ("{{ messages[0].content.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
    ],
)
def test_template_error_gives_cause_without_message_content(source, cause):
    with pytest.raises(RequestError, match=f"chat template rejects: {cause}$"):
        ChatTemplate(source, {}).render_prompt([QUESTION])
