#!/usr/bin/env bash
# Installs a real tritonserver into .venv-triton, for tests/integration/engines/test_triton_server.py.
# Does nothing if the same requirements are already installed.
set -euo pipefail
cd "$(dirname "$0")/../.."

venv=.venv-triton
server_requirement=nvidia-pytriton==0.7.0
# The server's Python backend cannot use NumPy 2, so it has a separate environment.
libraries=("numpy<2" onnxruntime)
requirements="$server_requirement ${libraries[*]}"

if [ "$(uname -sm)" != "Linux x86_64" ]; then
    echo "tritonserver is installed on Linux x86-64 only: its test will be skipped" >&2
    exit 0
fi
[ "$(cat "$venv/installed" 2>/dev/null)" = "$requirements" ] && exit 0

"${PYTHON:-python3}" -m venv --clear "$venv"
"$venv/bin/pip" install --quiet --no-compile "${libraries[@]}"
"$venv/bin/pip" install --quiet --no-compile --no-deps "$server_requirement"

version=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
server_directory=lib/python$version/site-packages/pytriton/tritonserver
cp "$venv/$server_directory/python_backend_stubs/$version/triton_python_backend_stub" "$venv/$server_directory/backends/python/"
ln -s "$server_directory" "$venv/tritonserver"
echo "$requirements" > "$venv/installed"
