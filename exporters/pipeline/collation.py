"""Pad windows into a batch, and split a batch's outputs into unpadded windows."""

from collections.abc import Sequence

import numpy as np

from .request import Arrays, Window
from .settings import PipelineSettings


def collate_windows(settings: PipelineSettings, windows: Sequence[Window], row_count: int, length: int) -> Arrays:
    """Pad each 1-D input to `length`, or to the longest window if it is 0. Repeat the last window up to `row_count`."""
    longest = max(window.length for window in windows)
    if 0 < length < longest:
        raise ValueError(f"a window has length {longest}, which exceeds the batch's length of {length}")
    rows, length = [*windows, *[windows[-1]] * (row_count - len(windows))], length or longest
    arrays, token_mask = {}, None
    for name in settings["input_names"]:
        values = [window.inputs[name] for window in rows]
        first = np.asarray(values[0])
        dtype = np.float32 if first.dtype.kind == "f" else np.int64
        if first.ndim != 1 or all(len(row) == length for row in values):
            arrays[name] = np.array(values, dtype)
            continue
        if token_mask is None:
            positions = np.arange(length)[::-1] if settings["padding_side"] == "left" else np.arange(length)
            token_mask = positions < np.array([[len(row)] for row in values])
        arrays[name] = np.full(token_mask.shape, settings["pad_token"] if name.endswith("input_ids") else 0, dtype)
        arrays[name][token_mask] = np.concatenate(values)
    return arrays


def split_batch_outputs(
    settings: PipelineSettings, outputs: Arrays, windows: Sequence[Window], inputs: Arrays
) -> list[Arrays]:
    """Return a view of `outputs` for each window. An output that has no batch axis is omitted."""
    row_count = len(next(iter(inputs.values())))
    window_outputs: list[Arrays] = [{} for _ in windows]
    for name, value in outputs.items():
        if value.shape[:1] != (row_count,):
            continue
        axes = settings["sequence_axes"].get(name, ())
        for row, (window, arrays) in enumerate(zip(windows, window_outputs)):
            if not axes:
                arrays[name] = value[row]
                continue
            unpadded = slice(-window.length, None) if settings["padding_side"] == "left" else slice(window.length)
            arrays[name] = value[(row, *(unpadded if axis in axes else slice(None) for axis in range(1, value.ndim)))]
    return window_outputs
