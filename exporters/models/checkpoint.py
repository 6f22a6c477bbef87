"""Locate or download a model's files and compute their identity, without loading the model."""

import contextlib
import errno
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from exporters.models import identity
from exporters.models.layout import (
    ADAPTER_CONFIG_FILENAME,
    ADAPTER_WEIGHT_FILENAMES,
    CONFIG_FILENAME,
    MODULE_FILE_PATTERNS,
    MODULES_FILENAME,
    NON_WEIGHT_PATTERNS,
    WEIGHT_FORMATS,
    has_adapter,
    has_weights,
    read_json,
)
from exporters.spec import ModelError


@dataclass(frozen=True)
class HubOptions:
    """Options for looking up a model on the Hugging Face Hub."""

    cache_dir: str | None = None
    revision: str | None = None
    refresh: bool = False
    """Query the hub even when the model is cached."""
    verbose: bool = False


@dataclass(frozen=True)
class Checkpoint:
    """The location and identity of a model. The fields are a subset of `ModelSpec`'s."""

    directory: str
    adapter_directory: str
    identity: str
    stamps: tuple[tuple[str, str], ...]


def locate_checkpoint(name: str, hub: HubOptions, include_weights: bool, hash_cache_directory: Path) -> Checkpoint:
    """Locate the model `name`. For an adapter saved without its base model, locate the base model too."""
    requested = _locate_without_base(name, hub, include_weights, hash_cache_directory)
    directory = Path(requested.directory)
    if not has_adapter(directory) or ((directory / CONFIG_FILENAME).is_file() and has_weights(directory)):
        return requested
    adapter_config = read_json(directory / ADAPTER_CONFIG_FILENAME)
    if not (base_name := adapter_config.get("base_model_name_or_path")):
        raise ModelError(
            f"{name} is an adapter that names no base model: set base_model_name_or_path in {ADAPTER_CONFIG_FILENAME}"
        )
    try:
        base = _locate_without_base(
            base_name, replace(hub, revision=adapter_config.get("revision")), include_weights, hash_cache_directory
        )
    except ModelError as error:
        raise ModelError(f"{name} is an adapter, and its base model is missing: {error}") from error
    if has_adapter(Path(base.directory)):
        raise ModelError(f"the base model of {name} has an adapter too: merge that one and save it first")
    return Checkpoint(
        base.directory, requested.directory, f"{requested.identity}+{base.identity}", requested.stamps + base.stamps
    )


def _locate_without_base(name: str, hub: HubOptions, include_weights: bool, hash_cache_directory: Path) -> Checkpoint:
    local_path = Path(name).expanduser()
    # Stamp before hashing, so that a write during hashing is detected too. A hub snapshot is immutable.
    stamps = ((str(local_path.resolve()), identity.compute_stamp(local_path.resolve())),) if local_path.is_dir() else ()
    directory, content_id = resolve_model(name, hub, include_weights, hash_cache_directory)
    return Checkpoint(str(directory), str(directory), content_id, stamps)


def resolve_model(name: str, hub: HubOptions, include_weights: bool, hash_cache_directory: Path) -> tuple[Path, str]:
    """Return the directory of the model `name` and the identity of its contents, downloading it if needed."""
    local_path = Path(name).expanduser()
    if local_path.is_dir():
        directory = local_path.resolve()
        if os.fsencode(directory).decode(errors="replace") != str(directory):
            raise ModelError(f"the path of {name} is not UTF-8, so its weights cannot be opened: rename the directory")
        if not _is_model_directory(local_path, include_weights=False):
            raise ModelError(f"{name} has no config.json: name a directory written by save_pretrained")
        if not _is_model_directory(local_path, include_weights):
            raise ModelError(f"{name} lacks its weights, or a shard of them: add them, or use --random_weights")
        return directory, identity.compute_content_hash(directory, include_weights, hash_cache_directory)
    if local_path.is_absolute() or name.startswith((".", "~")) or name.count("/") > 1:
        raise ModelError(f"there is no directory {name}")
    if hub.refresh or not (snapshot := _find_cached_snapshot(name, hub, include_weights)):
        snapshot = _download_model(name, hub, include_weights)
    else:
        _download_missing_files(name, replace(hub, revision=snapshot.name), snapshot, include_weights)
    return snapshot, snapshot.name


def _is_model_directory(directory: Path, include_weights: bool) -> bool:
    """Return whether `directory` contains a full model or an adapter."""
    if has_adapter(directory):
        return not include_weights or any((directory / name).is_file() for name in ADAPTER_WEIGHT_FILENAMES)
    return (directory / CONFIG_FILENAME).is_file() and (not include_weights or has_weights(directory))


def _download_missing_files(name: str, hub: HubOptions, directory: Path, include_weights: bool) -> None:
    """Complete a snapshot that another program may have cached without its tokenizer, modules or adapter."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        repo_paths = [file.path for file in get_cached_repo_tree(name, revision=hub.revision, cache_dir=hub.cache_dir)]
    except errors.CachedRepoTreeNotFoundError:
        with contextlib.suppress(ModelError):  # Offline, the file list is unknown, so use the snapshot as it is.
            _download_model(name, hub, include_weights)
        return
    missing_paths = [path for path in repo_paths if not (directory / path).is_file()]
    required_patterns = [MODULES_FILENAME, ADAPTER_CONFIG_FILENAME]  # Without these, a different model would load.
    if MODULES_FILENAME in repo_paths:
        required_patterns += MODULE_FILE_PATTERNS
    if include_weights and not has_weights(directory):  # A repository may have both an adapter and full weights.
        required_patterns += [pattern for patterns in WEIGHT_FORMATS for pattern in patterns]
    if any(fnmatch(path, pattern) for path in missing_paths for pattern in required_patterns):
        _download_model(name, hub, include_weights)
    elif any(fnmatch(path, pattern) and "/" not in path for path in missing_paths for pattern in NON_WEIGHT_PATTERNS):
        with contextlib.suppress(ModelError):  # A missing tokenizer changes the inputs, but not the model.
            _download_model(name, hub, include_weights)


def _find_cached_snapshot(name: str, hub: HubOptions, include_weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for filename in (CONFIG_FILENAME, ADAPTER_CONFIG_FILENAME):
        try:
            cached_path = try_to_load_from_cache(name, filename, cache_dir=hub.cache_dir, revision=hub.revision)
        except ValueError as error:
            raise ModelError(f"{name} is neither a directory nor a valid Hugging Face id") from error
        if isinstance(cached_path, str) and _is_model_directory(Path(cached_path).parent, include_weights):
            return Path(cached_path).parent
    return None


def download_hub_file(name: str, filename: str, hub: HubOptions) -> Path:
    """Return the path of `filename` in the repository `name`, downloading it unless it is cached.

    Also download the repository's config files, and the files whose names start with `filename` (external data).
    """
    from huggingface_hub import try_to_load_from_cache

    with _translate_download_errors(name, hub):
        cached_path = try_to_load_from_cache(name, filename, cache_dir=hub.cache_dir, revision=hub.revision)
        if isinstance(cached_path, str) and not hub.refresh:
            return Path(cached_path)
        _fetch_files(name, hub, NON_WEIGHT_PATTERNS)
        path = _fetch_files(name, hub, (f"{filename}*",), ignore_pattern=None) / filename
    if not path.is_file():
        raise ModelError(f"{name} has no file {filename}")
    return path


def _fetch_files(name: str, hub: HubOptions, patterns: tuple[str, ...], ignore_pattern: str | None = "*/*") -> Path:
    from huggingface_hub import snapshot_download

    with contextlib.nullcontext() if hub.verbose else _disable_hub_output():
        directory = snapshot_download(
            name,
            revision=hub.revision,
            cache_dir=hub.cache_dir,
            allow_patterns=list(patterns),
            ignore_patterns=ignore_pattern,
        )
    return Path(directory)


def _download_model(name: str, hub: HubOptions, include_weights: bool) -> Path:
    fetch_files = partial(_fetch_files, name, hub)
    with _translate_download_errors(name, hub):
        directory = fetch_files(NON_WEIGHT_PATTERNS)
        if (directory / MODULES_FILENAME).is_file():
            fetch_files(MODULE_FILE_PATTERNS, ignore_pattern=None)
        if include_weights and has_adapter(directory):
            fetch_files(ADAPTER_WEIGHT_FILENAMES)
        for patterns in WEIGHT_FORMATS:
            if include_weights and not has_weights(directory):
                fetch_files(patterns)
    if not _is_model_directory(directory, include_weights):
        raise ModelError(f"{name} has no config.json with PyTorch weights, so transformers cannot load it")
    return directory


@contextlib.contextmanager
def _translate_download_errors(name: str, hub: HubOptions) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated: accept its terms on huggingface.co, then run `hf auth login`") from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{name} has no revision {hub.revision}") from error
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        spelling_hint = "its spelling and --revision" if hub.revision else "its spelling"
        hint = f"check {spelling_hint}, the network, and your login if it is private"
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
            hint = "the download directory is full or read-only, so name another with -c"
        raise ModelError(f"{name} is not a directory, is not cached and did not download: {hint} ({cause})") from error


@contextlib.contextmanager
def _disable_hub_output() -> Iterator[None]:
    from huggingface_hub.utils import disable_progress_bars, logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with disable_progress_bars(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(level)
