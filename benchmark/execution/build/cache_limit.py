"""A job's use of its artifact caches, and enforcement of `--cache_limit_gb` on them."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from benchmark.core.errors import format_count
from benchmark.core.events import Activity, Listener
from benchmark.core.sweep import RunOptions
from exporters.cache import eviction, prune, usage


@contextlib.contextmanager
def open_caches(roots: Iterable[Path]) -> Iterator[None]:
    """Prepare the caches at `roots` for a job, and mark them as in use inside the context."""
    with contextlib.ExitStack() as stack:
        for root in roots:
            stack.enter_context(usage.register_active_run(root))
            prune.restrict_legacy_artifacts(root)
        yield


@contextlib.contextmanager
def enforce_cache_limits(run_options: Sequence[RunOptions], notify: Listener) -> Iterator[None]:
    """Mark the caches of `run_options` as in use inside the context, then trim each one that grew to its limit."""
    limits_gb = {Path(options.onnx_dir): options.cache_limit_gb for options in run_options}
    start_time = time.time() - usage.MTIME_RESOLUTION_SECONDS
    with open_caches(limits_gb):
        yield
        for root, limit_gb in limits_gb.items():
            if eviction.has_grown(root, start_time):
                notify(Activity(_trim_cache(root, limit_gb)))


def _trim_cache(root: Path, limit_gb: float) -> str:
    """Trim the cache at `root` to `limit_gb`, and return a summary for the user."""
    size_bytes, removed_entries = eviction.trim_cache(root, limit_gb * 1e9)
    message = f"The artifact cache {root} holds {size_bytes / 1e9:.1f} GB, and --cache_limit_gb is {limit_gb:g}"
    if removed_entries:
        freed_gb = sum(entry.size_bytes for entry in removed_entries) / 1e9
        message += (
            f". Removed the {format_count(len(removed_entries), 'artifact')} least recently used ({freed_gb:.1f} GB)"
        )
    if size_bytes > limit_gb * 1e9:
        message += ". The remaining artifacts are in use by runs or saved plans"
        if usage.find_missing_plans(root):
            message += "; doctor --release_missing_plans releases those of deleted plans"
    return message
