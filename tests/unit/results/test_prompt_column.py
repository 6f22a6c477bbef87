"""The `prompt` column of the detail CSV."""

import json

from benchmark.results.columns import get_detail_columns
from benchmark.results.migrations import redact_row


def test_prompt_is_not_redacted_on_load():
    row = {"prompt": json.dumps(["Find https://example.org/?q=1 for user:ana@ "])}
    assert redact_row(row) == row


def test_prompt_follows_columns_of_earlier_releases():
    names = list(get_detail_columns())
    assert names.index("prompt") > names.index("unfinished")
