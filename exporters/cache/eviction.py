"""LRU eviction that keeps the cache under a size limit."""

from pathlib import Path

from exporters.cache.prune import CachedArtifact, iter_cache_entries, remove_if_unused


def has_grown(root: Path, since: float) -> bool:
    """Return whether an artifact may have been added after `since`. This is much faster than measuring the cache."""
    return any(directory.stat().st_mtime >= since for directory in root.glob("[!.]*/"))


def trim_cache(root: Path, max_bytes: float) -> tuple[int, list[CachedArtifact]]:
    """Evict least recently used artifacts down to `max_bytes`. Return the remaining size and the evicted entries."""
    entries = sorted(iter_cache_entries(root), key=lambda entry: entry.last_use)
    size_bytes, removed = sum(entry.size_bytes for entry in entries), []
    for entry in entries:
        if size_bytes > max_bytes and remove_if_unused(root, entry.directory, entry.last_use):
            size_bytes -= entry.size_bytes
            removed.append(entry)
    return size_bytes, removed
