"""Classification of the exceptions that a worker raises."""

import pytest

from benchmark.execution.workers.failures import FailureType, classify_error


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), OSError("589824 requested and 4 written")])
def test_classify_error_reports_full_disk(error):
    failure_type, reason = classify_error(error)
    assert failure_type == FailureType.FAILED
    assert reason == "the disk is full: free some space, or move --onnx_dir"


@pytest.mark.parametrize(
    "message",
    [
        "TensorRT could not build an engine: Error Code 2: OutOfMemory (Requested size was 4294967296 bytes.)",
        "CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "CUDA failure 2: out of memory",
    ],
)
def test_gpu_allocation_errors_are_classified_as_out_of_memory(message):
    failure_type, _ = classify_error(RuntimeError(message))
    assert failure_type is FailureType.OUT_OF_MEMORY
