"""Build steps for the TensorFlow artifacts."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from exporters.cache.metadata import EngineArtifactMetadata, OnnxMetadata
from exporters.error_messages import translate_export_errors
from exporters.models import loading
from exporters.spec import ModelSpec, Precision
from exporters.tensorflow.translate import GraphTranslator
from exporters.tensorflow.values import TensorFlowBuilder


def build_saved_model(output_directory: Path, spec: ModelSpec, precision: Precision) -> EngineArtifactMetadata:
    """Write a SavedModel with one signature for all shapes and with Hugging Face's input and output names."""
    tf.config.set_visible_devices([], "GPU")
    wrapper = loading.load_model(spec)
    with translate_export_errors("the translation to TensorFlow"):
        module = build_module(GraphTranslator(wrapper, precision))
    tf.saved_model.save(module, str(output_directory), signatures=module.serve)
    return {"file": ""}


def build_module(translator: GraphTranslator) -> tf.Module:
    weights: list[tf.Variable] = []

    def store_weight(array: Any) -> tf.Tensor:
        with tf.init_scope():
            weights.append(tf.Variable(array, trainable=False, name=f"weight_{len(weights)}"))
        return weights[-1].value()

    def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = translator.build_graph(TensorFlowBuilder(store_weight, translator.float_type), inputs)
        return dict(zip(translator.wrapper.output_names, outputs, strict=True))

    # tf.function traces a function that creates variables twice, which would run the translation twice.
    traced = tf.compat.v1.wrap_function(serve, translator.get_signature())
    module = tf.Module()
    module.serve = tf.function(lambda *inputs: traced(*inputs), translator.get_signature(), autograph=False)
    module.weights = weights
    return module


def build_onnx_model(output_directory: Path, spec: ModelSpec) -> OnnxMetadata:
    """Export the model to ONNX through TensorFlow and tf2onnx."""
    from exporters.onnx.serialization import save_export
    from exporters.tensorflow.to_onnx import convert_to_onnx

    tf.config.set_visible_devices([], "GPU")
    wrapper = loading.load_model(spec)
    with translate_export_errors("the translation through TensorFlow"):
        return save_export(convert_to_onnx(GraphTranslator(wrapper)), wrapper, output_directory)
