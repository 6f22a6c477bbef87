"""The TensorFlow engines on a GPU, in every floating-point precision."""

import pytest

from exporters.cache.versions import get_library_version

pytestmark = pytest.mark.skipif(not get_library_version("tensorflow"), reason="needs the tensorflow extra")


@pytest.mark.gpu
def test_tensorflow_engines_run_on_gpu_in_every_float_precision(run_benchmark, get_tiny_model):
    frame = run_benchmark(
        [get_tiny_model("bert")],
        engines=["tensorflow", "tensorflow_xla"],
        use_gpu=True,
        precision=["fp32", "fp16", "bf16"],
        input_counts=[3],
    )
    assert set(frame.status) == {"ok"}, set(frame.reason)
    assert set(frame.providers) == {"GPU", "XLA_GPU"}
