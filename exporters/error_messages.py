"""Convert library exceptions to short error messages."""

import contextlib
import re
import traceback
from collections.abc import Iterator

from exporters.spec import ModelError, NeedsFixedShape, Unsupported

OUT_OF_MEMORY_PATTERN = re.compile(
    r"out.?of.?memory|failed to allocate|can't allocate|bad_alloc|alloc(ation)?_failed|resourceexhausted|memoryerror",
    re.IGNORECASE,
)
DATA_DEPENDENCE_MARKERS = ("GuardOnDataDependentSymNode", "data-dependent", "DataDependentOutputException")
SENTENCE_END = re.compile(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.)\s+(?=[A-Z])")


def is_out_of_memory(error: BaseException) -> bool:
    return bool(OUT_OF_MEMORY_PATTERN.search(f"{type(error).__name__}: {error}"))


def split_sentences(message: object) -> list[str]:
    """Split `message` into sentences, removing ANSI color codes and line breaks."""
    return SENTENCE_END.split(" ".join(re.sub(r"\x1b\[[0-9;]*m", "", str(message)).split()))


def get_first_sentence(error: BaseException) -> str:
    """Return the first sentence of the message of `error`, on one line and without its final period."""
    paragraph = str(error).strip().split("\n\n")[0]
    return split_sentences(paragraph)[0].rstrip(".:") or type(error).__name__


def describe_load_error(error: Exception) -> str:
    """Summarize `error`. If a missing package caused it, name the package to install."""
    if isinstance(error, ImportError):
        pip_hint = re.search(r"pip install (?:-U )?[`'\"]?([A-Za-z][\w-]*)", str(error))
        if package := pip_hint[1] if pip_hint else (error.name or "").partition(".")[0]:
            return f"it needs the {package} package, so install that with `pip install {package}`"
    return get_first_sentence(error)


@contextlib.contextmanager
def translate_export_errors(tool: str, may_fix_shape: bool = False) -> Iterator[None]:
    """Re-raise an error of the tracer or exporter `tool` as `Unsupported` or `ModelError`, with a short message.

    With `may_fix_shape`, raise `NeedsFixedShape` instead. OS errors and out-of-memory errors propagate unchanged.
    """
    try:
        yield
    except (ModelError, NeedsFixedShape, Unsupported):
        raise
    except Exception as error:
        causes = list(_iter_causes(error))
        if any(isinstance(cause, OSError) or is_out_of_memory(cause) for cause in causes):
            raise
        if may_fix_shape:
            raise NeedsFixedShape(f"{tool} cannot export this model with dynamic shapes") from error
        if reason := _get_unsupported_reason(causes):
            raise Unsupported(f"{tool} cannot export this model, because {reason}: use -e torch") from error
        location = _find_model_function(causes) or "this model"
        raise ModelError(
            f"{tool} failed on {location} ({get_first_sentence(causes[-1])}): --verbose shows more"
        ) from error


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the `__cause__` chain. Exporters wrap the root cause, which comes last, in long generic messages."""
    while error is not None:
        yield error
        error = error.__cause__


def _get_unsupported_reason(causes: list[BaseException]) -> str:
    messages = " ".join(f"{type(cause).__name__}: {cause}" for cause in causes)
    if any(marker.lower() in messages.lower() for marker in DATA_DEPENDENCE_MARKERS):
        return f"{_find_model_function(causes) or 'its code'} has a data-dependent branch or shape"
    if operator_match := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", messages):
        return f"it has no translation for the operator {operator_match[1]}"
    return ""


def _find_model_function(causes: list[BaseException]) -> str:
    """Return the name of the innermost model function in the tracebacks of `causes`, or an empty string."""
    frames = [frame for cause in causes for frame, _ in traceback.walk_tb(cause.__traceback__)]
    names = [frame.f_code.co_qualname for frame in frames if "modeling_" in frame.f_code.co_filename]
    return names[-1] if names else ""
