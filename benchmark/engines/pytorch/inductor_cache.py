"""Enables Inductor's graph cache for frozen CPU graphs.

Freezing packs the weights into oneDNN tensors, and Inductor then bypasses its cache because they cannot be pickled. But
the cache never stores a frozen weight: the key has only its shape and dtype, and the values come from the live model.
"""

from functools import cache
from typing import Any

import torch
from torch._inductor import codecache
from torch._inductor.freezing_utils import is_frozen_param


@cache
def enable_packed_weight_caching() -> None:
    """Patch Inductor's cacheability check to accept frozen weights.

    No effect on a torch release that has this check elsewhere; compilation is then slower.
    """
    validator: Any = getattr(codecache, "CacheabilityValidator", None)
    check_tensor: Any = getattr(validator, "check_tensor", None)
    extract_metadata: Any = getattr(codecache, "extract_tensor_metadata_for_cache_key", None)
    if check_tensor and extract_metadata:
        validator.check_tensor = staticmethod(lambda tensor: None if is_frozen_param(tensor) else check_tensor(tensor))
        codecache.extract_tensor_metadata_for_cache_key = lambda tensor: extract_metadata(_to_picklable_tensor(tensor))


def _to_picklable_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") if tensor.is_mkldnn else tensor
