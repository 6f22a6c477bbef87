"""A bundle's README.md: how to run it, and what was measured."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

README_FILENAME = "README.md"
USAGE = """
```sh
pip install -r requirements.txt
python predict.py --help
```

```python
from predict import Predictor

with Predictor() as predictor:
    results = predictor(rows)  # A list of rows, sorted into batches.
    result = predictor.submit(row).result()  # One request, batched with those of other threads.
```
"""


def format_readme(settings: Mapping[str, Any]) -> str:
    """`settings` is the contents of bundle.json."""
    lines = [f"# {_format_code(settings['name'])}", USAGE, "## Measurements", ""]
    lines += [f"- {statement}." for statement in _describe_measurements(settings)]
    return "\n".join([*lines, "", "bundle.json has the settings and all the evidence.", ""])


def _describe_measurements(settings: Mapping[str, Any]) -> Iterator[str]:
    evidence, batching, built_for = settings["evidence"], settings["batching"], settings["built_for"]
    measured = evidence.get("as_bundled", evidence["chosen"])
    yield f"{_format_code(measured['config'])}, on {_format_code(built_for['gpu'] or built_for['cpu'])}"
    token_limit = f" and {batching['max_tokens']:,} tokens" if batching["max_tokens"] else ""
    yield (
        f"`submit` runs {settings['instances']} instance(s) of {settings['engine']['threads']} thread(s), with "
        f"{'packed ' if batching['is_packed'] else ''}batches of at most {settings['batch_size']} row(s){token_limit}"
    )
    if not (load := evidence.get("load")):
        yield "No request rate was measured through this bundle's session: `tune --max_p99_ms` measures one"
        return
    p99 = f"the p99 was {load['p99_ms']:.4g} ms" if "p99_ms" in load else "there were too few requests for a p99"
    yield (
        f"At {load['request_rate']:g} requests a second, the median latency was {load['median_ms']:.4g} ms and {p99} "
        f"({load['request_count']:,} Poisson arrivals of rows from {_format_code(measured['data'])}, without HTTP)"
    )
    if "max_request_rate" in load:
        yield f"That is the highest measured rate with a p99 within {evidence['limits']['max_p99_ms']:g} ms"


def _format_code(text: str) -> str:
    """Return `text` as a Markdown code span, so that a name is never read as markup."""
    return "`" + re.sub(r"[`\s]+", " ", text) + "`"
