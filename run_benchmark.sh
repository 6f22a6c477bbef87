#!/usr/bin/env bash
# Runs `python -m benchmark ARGS` in the project's .venv, which it creates on first use.
set -euo pipefail
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/scripts/setup.sh"

# Print the comma-separated extras that the arguments require, including those of any sweep file among them.
get_required_extras() {
    local tokens=" $* " argument extras=
    for argument; do
        if [[ $argument == *.toml && -f $argument ]]; then
            tokens+=$(sed 's/#.*//' "$argument" | tr '"=,[]\n'"'" ' ')
        fi
    done
    tokens=$(tr '[:upper:]=' '[:lower:] ' <<<"$tokens ")
    [[ $tokens =~ \ (tensorflow|tensorflow_xla|tf|all)\  ]] && extras+=,tensorflow
    [[ $tokens =~ \ (openvino|tune|all)\  ]] && extras+=,openvino
    [[ $tokens =~ \ (--)?cluster\  ]] && extras+=,cluster
    [[ $tokens =~ \ (--)?triton(_url)?\  ]] && extras+=,triton
    # `--provider tensorrt` needs a different TensorRT version than the tensorrt extra installs.
    [[ $tokens == *" tensorrt "* && $tokens != *provider* ]] && nvidia-smi >/dev/null 2>&1 && extras+=,tensorrt
    echo "${extras#,}"
}

ensure_environment "$(get_required_extras "$@")"
if [ $# -eq 0 ]; then
    set -- -m sentence-transformers/all-MiniLM-L6-v2 -e onnxruntime torch -p fp32 int8 -s 16 128
fi
exec "$python" -P -m benchmark "$@"
