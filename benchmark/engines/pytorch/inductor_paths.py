"""Shell-safe paths for Inductor.

Inductor puts paths on the compiler's command line unquoted, so a path with a space is replaced by a symlink.
"""

import hashlib
import os
import shlex
import tempfile
from pathlib import Path

from torch.utils import cpp_extension


def set_inductor_cache_directory(cache_directory: Path) -> None:
    cache_directory.mkdir(parents=True, exist_ok=True)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = _get_shell_safe_path(str(cache_directory))
    cpp_extension.TORCH_LIB_PATH = _get_shell_safe_path(cpp_extension.TORCH_LIB_PATH)


def _get_shell_safe_path(path: str) -> str:
    """Return `path`, or a symlink to it if `path` needs shell quoting.

    The symlink's name is the same in every run, because the command line is part of the cache key.
    """
    if os.name != "posix" or shlex.quote(path) == path:
        return path
    link_directory = Path(tempfile.gettempdir()) / f"benchmark-links-{os.getuid()}"
    link_directory.mkdir(mode=0o700, exist_ok=True)
    if link_directory.lstat().st_uid != os.getuid():
        raise PermissionError(f"{link_directory} belongs to another user: set TMPDIR to a directory that you own")
    link = link_directory / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    temporary_link = link.with_suffix(f".{os.getpid()}")
    temporary_link.symlink_to(path)
    return str(temporary_link.replace(link))
