"""The TensorFlow engines with `-g`. TensorFlow is real, and its device list is patched to include two GPUs.

TensorFlow accepts device settings only once per process, so each case runs in a worker.
"""

from dataclasses import replace

import numpy as np
import pytest

from benchmark.core.config import Config
from benchmark.engines.base import Job
from benchmark.engines.registry import load_engine_class
from benchmark.execution.workers.failures import WorkerError
from benchmark.measure.gpu import list_gpu_names
from exporters.cache.versions import get_library_version

pytestmark = [
    pytest.mark.skipif(not get_library_version("tensorflow"), reason="needs the tensorflow extra"),
    pytest.mark.skipif(bool(list_gpu_names()), reason="needs a host with no GPU"),
]

SECOND_CPU = "/job:localhost/replica:0/task:0/device:CPU:1"


def save_model(output_directory):
    import tensorflow as tf

    module = tf.Module()
    module.table = tf.Variable([1.0, 2.0, 3.0], dtype=tf.float16)
    function = tf.function(lambda ids: {"y": tf.gather(module.table, ids) * 2}, autograph=False)
    signature = function.get_concrete_function(tf.TensorSpec([None], tf.int64, "ids"))
    tf.saved_model.save(module, str(output_directory), signature)


def mock_two_gpus():
    from tensorflow.python import pywrap_tfe

    device_names = [b"/physical_device:CPU:0", b"/physical_device:GPU:0", b"/physical_device:GPU:1"]
    pywrap_tfe.TF_ListPhysicalDevices = lambda: device_names


def run_on_second_cpu(job):
    """Run `job` with the one visible GPU redirected to a second logical CPU."""
    import tensorflow as tf
    from tensorflow.python.eager import context

    from benchmark.engines.tensorflow.runtime import DEVICE_TYPES

    mock_two_gpus()
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    real_device = tf.device
    tf.device = lambda name: real_device({"/GPU:0": SECOND_CPU}.get(name, name))
    DEVICE_TYPES["cuda"] = "CPU"
    load_engine_class(job.config.engine).check(job.config)
    engine = load_engine_class(job.config.engine)(job)
    with real_device(SECOND_CPU):  # A visible GPU is the default device.
        engine.bind({"ids": np.array([2, 0])})
        engine.run()

    session, operators = engine.session, []
    context.context().add_op_callback(
        lambda op_type, *_, **__: operators.append((op_type, context.context().device_name))
    )
    engine.synchronize()
    return {
        "synchronize_operators": list(operators),
        "devices": {tensor.device for tensor in [session.model.table, *session.arguments, *engine.results]},
        "outputs": [(output.dtype, output.tolist()) for output in engine.outputs()],
        "providers": engine.facts()["providers"],
    }


def get_gpu_settings(job):
    import tensorflow as tf
    from tensorflow.python.eager import context

    mock_two_gpus()
    load_engine_class(job.config.engine)(job)
    options = context.context().config.gpu_options
    return options.visible_device_list, options.allow_growth, tf.config.experimental.tensor_float_32_execution_enabled()


def run_with_soft_placement(job):
    """With soft placement, TensorFlow silently moves to the CPU any operator that it cannot run on the GPU."""
    mock_two_gpus()
    engine = load_engine_class(job.config.engine)(job)
    engine.run_inference({"ids": np.array([2, 0])})
    return engine.facts()


def check_without_soft_placement(config):
    import tensorflow as tf

    mock_two_gpus()
    tf.config.set_soft_device_placement(False)
    load_engine_class(config.engine).check(config)


@pytest.fixture(scope="module")
def call_in_worker(workers):
    def call_function(function, argument):
        with workers.open_worker(("tensorflow",), 120) as worker:
            return worker.call_function(function, argument)

    return call_function


@pytest.fixture(scope="module")
def job(call_in_worker, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("saved_model")
    call_in_worker(save_model, model_directory)
    return Job(
        Config("m", "tensorflow", "cuda", "fp16", device_id=1), None, model_directory, ("y",), (), model_directory
    )


@pytest.mark.parametrize("tf32", [False, True])
def test_engine_sets_visible_gpu_memory_growth_and_tf32(call_in_worker, job, tf32):
    job = replace(job, config=replace(job.config, tf32=tf32))
    visible_devices, allows_growth, tf32_enabled = call_in_worker(get_gpu_settings, job)
    assert visible_devices == "1"
    assert allows_growth
    assert tf32_enabled == tf32


@pytest.mark.parametrize(("engine", "providers"), [("tensorflow", "CPU"), ("tensorflow_xla", "XLA_CPU")])
def test_engine_allocates_on_and_synchronizes_only_selected_device(call_in_worker, job, engine, providers):
    result = call_in_worker(run_on_second_cpu, replace(job, config=replace(job.config, engine=engine)))
    assert result["synchronize_operators"] == [("SyncDevice", SECOND_CPU)]
    assert result["devices"] == {SECOND_CPU}
    assert result["outputs"] == [(np.float32, [6, 2])]
    assert result["providers"] == providers


def test_gpu_cell_is_unsupported_when_outputs_are_computed_on_cpu(call_in_worker, job):
    with pytest.raises(WorkerError, match="no fp16 kernels for this model on /GPU:0") as error:
        call_in_worker(run_with_soft_placement, job)
    assert error.value.failure_type.name == "UNSUPPORTED"


@pytest.mark.parametrize(
    ("overrides", "failure_type", "message"),
    [
        ({}, "UNAVAILABLE", "tensorflow cannot run on /GPU:0"),
        ({"device_id": 2}, "UNAVAILABLE", "finds 2 GPUs, so it cannot use GPU 2: --device_id counts from 0"),
        ({"device": "mps"}, "UNSUPPORTED", "the CPU and CUDA, not mps"),
    ],
)
def test_check_rejects_unusable_device_before_model_loading(call_in_worker, job, overrides, failure_type, message):
    with pytest.raises(WorkerError, match=message) as error:
        call_in_worker(check_without_soft_placement, replace(job.config, **overrides))
    assert error.value.failure_type.name == failure_type
