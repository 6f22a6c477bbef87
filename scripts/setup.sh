# Sourced by run_benchmark.sh and run_tests.sh. Sets $root and $python.
# `ensure_environment EXTRAS` creates or updates .venv with the comma-separated EXTRAS.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python="$root/.venv/bin/python"
# Bytecode is compiled on first import, which halves the install time. Unless it is cached, every worker recompiles it.
unset PYTHONDONTWRITEBYTECODE

ensure_environment() {
    is_installed "$1" || require_permissions
    # flock serializes concurrent installs. It is released on process exit, so a killed install leaves no stale lock.
    is_installed "$1" || python3 -c '
import fcntl, subprocess, sys
with open(sys.argv[1]) as lock_file:
    fcntl.flock(lock_file, fcntl.LOCK_EX)
    sys.exit(subprocess.call(sys.argv[2:]))
' "$root/scripts/setup.sh" bash -euc 'source "$1"; is_installed "$2" || install_environment "$2"' bash "$root/scripts/setup.sh" "$1" >&2
}

# Exit 2 if this user lacks execute or write permission on .venv. It is not corrupt, so it must not be recreated.
require_permissions() {
    local exit_code=0
    "$python" -c '' 2>/dev/null || exit_code=$?
    if [ "$exit_code" -eq 126 ]; then
        echo "error: this user may not execute $python: ask its owner for access, or use a separate clone" >&2
        exit 2
    fi
    if [ -e "$root/.venv" ] && [ ! -w "$root/.venv" ]; then
        echo "error: $root/.venv needs installing, and this user may not write to it: ask its owner to run this" >&2
        exit 2
    fi
}

compute_fingerprint() {
    { echo "$root"; cat "$root/pyproject.toml" "$root/constraints.txt"; } | cksum
}

is_installed() {
    [ -x "$python" ] || return 1
    local extra
    for extra in base ${1//,/ }; do
        [ "$(cat "$root/.venv/installed-$extra" 2>/dev/null)" = "$(compute_fingerprint)" ] || return 1
    done
}

# Export pip's mirror settings for uv, which does not read them. extra-index-url is omitted: uv takes all files of
# a release from the first index that lists it, even if that index lacks the wheel for this platform.
export_pip_settings() {
    local key value
    while IFS='=' read -r key value; do
        value=${value//\\n/ }
        value=${value//\'/}
        case $key in
        *.index-url) export UV_DEFAULT_INDEX=$value ;;
        *.find-links) UV_FIND_LINKS=$(echo $value | tr ' ' ,) && export UV_FIND_LINKS ;;
        *.cert) export SSL_CERT_FILE=$value ;;
        esac
    done < <("$python" -m pip config list | sort -s -t . -k 1,1r)  # Environment variables sort last, so they override.
}

install_environment() {
    if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "error: python3 must be 3.11 or newer, and is $(python3 --version)"
        exit 2
    fi
    echo "Installing${1:+ the extras $1} into $root/.venv. This happens once."
    # A partially extracted package is indistinguishable from a complete one, so an interrupted install recreates .venv.
    if [ -e "$root/.venv/installing" ] || ! "$python" -m pip --version >/dev/null 2>&1; then
        if [ -e "$root/.venv" ] && [ ! -O "$root/.venv" ]; then
            echo "error: $root/.venv must be recreated, and belongs to another user: ask them to run this"
            exit 2
        fi
        python3 -m venv --clear "$root/.venv"
    fi
    touch "$root/.venv/installing"
    export_pip_settings
    if ! {
        "$python" -m pip install --constraint "$root/constraints.txt" uv &&
            (cd "$root" && "$python" -m uv pip install --constraint constraints.txt --build-constraint constraints.txt \
                --editable ".${1:+[$1]}")
    } >"$root/.venv/install.log" 2>&1; then
        tail -n 20 "$root/.venv/install.log"
        echo "error: the install failed; run this script again to retry"
        exit 2
    fi
    rm "$root/.venv/installing"
    local extra
    for extra in base ${1//,/ }; do
        compute_fingerprint >"$root/.venv/installed-$extra"
    done
}
