#!/bin/sh
# The Phoronix Test Suite runs this in the test's install directory, which is also HOME.
# BENCHMARK_CLONE is the absolute path of a clone of this project, whose environment the test uses.

if [ ! -x "${BENCHMARK_CLONE:-}/run_benchmark.sh" ]; then
    echo "Set BENCHMARK_CLONE to the absolute path of a clone of the benchmark." >&2
    echo 1 > ~/install-exit-status
    exit 1
fi
ln -sfn "$BENCHMARK_CLONE" clone
"$BENCHMARK_CLONE/run_benchmark.sh" --help > /dev/null
echo $? > ~/install-exit-status

# The suite runs the script named after the profile directory, with the four option values as arguments.
cat > transformer-inference <<'SCRIPT'
#!/bin/sh
gpu=
[ "$1" = cuda ] && gpu=--use_gpu
"$(readlink ~/clone)/run_benchmark.sh" $gpu --engines "$2" --models "$3" --batch_sizes "$4" --sequence_lengths 128 \
    --output_dir ~/csv --onnx_dir ~/onnx_models --format phoronix > "$LOG_FILE" 2>&1
echo $? > ~/test-exit-status
SCRIPT
chmod +x transformer-inference
