#!/usr/bin/env bash
# Writes the lock file, constraints.txt, from pyproject.toml. Locked versions that pyproject.toml still allows are kept.
#   scripts/lock.sh --check                  exit 1 if the lock is stale, and change nothing
#   scripts/lock.sh --upgrade-package NAME   other arguments go to `uv pip compile`
set -euo pipefail
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/setup.sh"
cd "$root"

is_check=false
if [ "${1:-}" = --check ]; then
    is_check=true
    shift
fi
temporary_directory=$(mktemp -d)
trap 'rm -r "$temporary_directory"' EXIT

# A stale lock can make the project's environment impossible to install, so uv does not depend on that environment.
if ! "$python" -m uv --version >/dev/null 2>&1; then
    python3 -m venv "$temporary_directory/venv"
    python=$temporary_directory/venv/bin/python
    "$python" -m pip install --quiet --constraint constraints.txt uv
fi
export_pip_settings
unset UV_FIND_LINKS # A local wheel, such as torch+cpu, has a version and dependencies that are unavailable on other hosts.

candidate=$temporary_directory/constraints.txt
cp constraints.txt "$candidate"
"$python" -m uv pip compile pyproject.toml --all-extras --group bootstrap --universal --python-version 3.11 \
    --no-python-downloads --no-annotate --custom-compile-command scripts/lock.sh --quiet --output-file "$candidate" "$@"

if ! $is_check; then
    cp "$candidate" constraints.txt
elif ! diff constraints.txt "$candidate"; then
    echo "error: constraints.txt does not match pyproject.toml; run scripts/lock.sh and commit the result" >&2
    exit 1
fi
