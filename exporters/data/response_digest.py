"""A compact form of a response, by which a served response is compared with the reference's."""

import hashlib
import math
from typing import Any, NamedTuple

import numpy as np

from exporters.pipeline.request import Response

DIGESTS_FILENAME = "response_digests.bin"
MAX_VALUE_COUNT = 128


class ResponseDigest(NamedTuple):
    discrete_hash: bytes
    """A hash of everything but the floating-point values: the structure, labels, texts and offsets."""
    values: Any
    """At most MAX_VALUE_COUNT of the floating-point values, evenly spaced."""


def compute_digest(response: Response) -> ResponseDigest:
    value_lists: list[list[float]] = [[]]

    def extract_floats(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: extract_floats(element) for key, element in value.items()}
        if isinstance(value, float):
            value = [float(value)]
        if not isinstance(value, list | tuple):
            return value
        if set(map(type, value)) != {float}:
            return list(map(extract_floats, value))
        value_lists.append(list(value))
        return f"{len(value)} floats"

    discrete_hash = hashlib.sha256(repr(extract_floats(response)).encode()).digest()
    values = np.concatenate(value_lists)
    return ResponseDigest(discrete_hash, values[:: math.ceil(values.size / MAX_VALUE_COUNT) or 1].astype(np.float32))
