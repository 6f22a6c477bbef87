"""Provider options on the command line, and fixed-shape sessions of exported models."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from benchmark.engines.base import Job
from benchmark.engines.onnxruntime import runtime
from benchmark.engines.onnxruntime.providers import CPU
from exporters.data import examples
from tests.support.onnxruntime_jobs import make_config


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--provider_options arena=1", "takes no options"),
        ("--provider dml --provider_options device_filtre=gpu", "did you mean device_filter"),
        ("--provider coreml --provider_options ProfileComputePlan=true", "takes 0, 1"),
        ("--provider coreml --provider_options MLComputeUnits=ANE -b 0", "CPUAndNeuralEngine"),
        ("--provider coreml --device_id 1", "--device_id has no effect"),
        ("--provider cuda --provider_options use_tf32=1", "use --tf32"),
        ("--provider tensorrt --provider_options trt_engine_cache_path=old", "--onnx_dir"),
        ("--provider tensorrt --provider_options trt_profile_min_shapes=x:1", "trt_profile_max_shapes"),
        (
            "--provider tensorrt --provider_options "
            "trt_profile_min_shapes=x:1,y:1,trt_profile_opt_shapes=x:2,trt_profile_max_shapes=x:4,y:4",
            "for the same inputs",
        ),
    ],
)
def test_option_that_would_be_ignored_or_contradict_a_column_exits_2(run_command, working_directory, flags, message):
    exit_code, _, stderr = run_command("-m", working_directory / "no-model", *flags.split())
    assert exit_code == 2
    assert message in stderr


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["bert", "whisper", "wav2vec2"])
def test_fixed_shape_session_matches_dynamic_session_without_shape_operators(
    run_benchmark, get_tiny_model, tmp_path, architecture
):
    [artifact] = run_benchmark([get_tiny_model(architecture)], optimizer_info=["no_opt"]).artifact.map(Path)
    dynamic_session = onnxruntime.InferenceSession(artifact, providers=[CPU])
    output_names = tuple(output.name for output in dynamic_session.get_outputs())
    config = make_config(CPU, io_binding=True, cuda_graph=True)
    engine = runtime.OnnxRuntime(Job(config, None, artifact, output_names, (), tmp_path / "compiled"))
    for example in examples.load_examples(artifact.parent):
        engine.bind(example.inputs)
        engine.run()
        for actual, expected in zip(engine.outputs(), dynamic_session.run(None, example.inputs), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
        if architecture != "wav2vec2":  # ONNX Runtime expands GroupNormalization with Shape, after constant folding.
            assert not {"Shape", "Range"} & set(engine.operator_placement[CPU])
        assert engine.fixed_shape_graph.input_shapes == {name: value.shape for name, value in example.inputs.items()}
