#!/usr/bin/env bash
# Runs the checks and tests in the project's .venv.
#   ./run_tests.sh              ruff, then all tests, concurrently with the lock check, mypy and import-linter
#   ./run_tests.sh tests/unit   with test paths, pytest only
#   --slow                      also run the tests that take minutes
#   --coverage                  print a coverage report that includes worker processes
# Other arguments go to pytest.
set -euo pipefail
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/scripts/setup.sh"
ensure_environment tensorflow,openvino,cluster,triton,dev
cd "$root"

# In collection order the short files of tests/unit come last, so both processes finish together.
pytest_arguments=(--numprocesses 2 --dist loadfile --no-loadscope-reorder)
has_test_paths=false
previous_argument=
for argument; do
    case $argument in
    --slow) bash tests/support/install_triton.sh ;;
    --coverage)
        pytest_arguments=(--cov "${pytest_arguments[@]}") # First, so that it cannot take a test path as its value.
        continue
        ;;
    tests | tests/* | */tests | */tests/*)
        [[ $argument == -* || $previous_argument =~ ^(-k|--ignore|--ignore-glob|--deselect)$ ]] || has_test_paths=true
        ;;
    esac
    pytest_arguments+=("$argument")
    previous_argument=$argument
done

if $has_test_paths; then
    exec "$python" -m pytest "${pytest_arguments[@]}"
fi

"$python" -m ruff check .
"$python" -m ruff format --check .
# These take a minute with empty caches, so they run concurrently with the tests. Their output comes last.
check_log=$(mktemp)
trap 'rm "$check_log"' EXIT
(scripts/lock.sh --check && "$python" -m mypy && .venv/bin/lint-imports) >"$check_log" 2>&1 &
check_pid=$!
exit_code=0
"$python" -m pytest "${pytest_arguments[@]}" || exit_code=$?
wait "$check_pid" || exit_code=$?
cat "$check_log"
exit "$exit_code"
