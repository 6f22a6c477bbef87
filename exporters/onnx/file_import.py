"""Import of the user's ONNX file into the cache, with the inputs and outputs of an export of its checkpoint."""

from pathlib import Path

import onnx_ir as ir
import torch

from exporters.cache.metadata import OnnxMetadata
from exporters.data import examples
from exporters.error_messages import translate_export_errors
from exporters.models import graph_inputs, graph_inspection, heads, loading, weights
from exporters.models.model_wrapper import ModelWrapper, SentenceTransformerWrapper
from exporters.onnx import serialization, upgrade
from exporters.onnx.graph import count_attentions
from exporters.spec import PROBE_SHAPES, ModelError, ModelSpec, Shape

TOKEN_OUTPUT, SENTENCE_OUTPUT = "last_hidden_state", "sentence_embedding"


def import_model(output_directory: Path, spec: ModelSpec) -> OnnxMetadata:
    """Adapt the inputs and outputs of the file `spec.graph`, save it, and return the artifact's metadata.

    The file's operators are unchanged. Those added around them cost microseconds, and `graph_changes` lists them.
    """
    wrapper = loading.load_model(spec.reference_spec)
    model = graph_inspection.load_graph(Path(spec.graph))
    fixed_sizes = graph_inspection.get_fixed_sizes(graph_inspection.get_graph_inputs(model.graph))
    changes = graph_inputs.adapt_inputs(model, wrapper.input_names)
    if spec.identity:
        void_outputs = weights.select_void_outputs(weights.find_affected_outputs(wrapper, wrapper.missing_weights))
        output_names = [name for name in _match_outputs(model.graph, wrapper) if name not in void_outputs]
        if (
            isinstance(wrapper, SentenceTransformerWrapper)
            and SENTENCE_OUTPUT not in output_names
            and TOKEN_OUTPUT in output_names
        ):
            _append_sentence_modules(model, wrapper)
            output_names.append(SENTENCE_OUTPUT)
            changes.append(f"adds the checkpoint's {SENTENCE_OUTPUT}")
        _require_head_outputs(output_names, wrapper, model.graph)
    else:
        for value in model.graph.outputs:
            _rename_output(model.graph, value, graph_inspection.get_canonical_name(value))
        output_names = list(wrapper.compute_outputs(wrapper.make_inputs(wrapper.info.get_example_shape())))
    shapes = [
        Shape(*(fixed_size or size for fixed_size, size in zip(fixed_sizes, wrapper.info.clamp_shape(probe_shape))))
        for probe_shape in PROBE_SHAPES
    ]
    examples.save_examples(output_directory, [examples.Example(wrapper.make_inputs(shape)) for shape in shapes])
    columns = {
        "attention_expected": count_attentions(model.graph),
        "nodes_before": len(model.graph),
        "graph_changes": "; ".join(changes),
    }
    metadata = OnnxMetadata(max_length=wrapper.info.max_length, own_experts=[], outputs=output_names, columns=columns)
    return serialization.save_model(model, output_directory, metadata)


def _match_outputs(graph: ir.Graph, wrapper: ModelWrapper) -> list[str]:
    """Rename the graph's outputs to the checkpoint's, and return the matched names.

    Outputs are matched by name first, and then in order among those with a compatible shape.
    """
    matches = {
        value: name
        for value in graph.outputs
        if (name := graph_inspection.get_canonical_name(value)) in wrapper.output_names
    }
    unmatched_names = [name for name in wrapper.output_names if name not in matches.values()]
    for value in graph.outputs:
        candidates = [name for name in unmatched_names if _has_compatible_shape(value, wrapper.dimensions[name])]
        if value not in matches and candidates:
            matches[value] = SENTENCE_OUTPUT if SENTENCE_OUTPUT in candidates else candidates[0]
            unmatched_names.remove(matches[value])
    for value, name in matches.items():
        _rename_output(graph, value, name)
    return list(matches.values())


def _has_compatible_shape(value: ir.Value, expected_shape: list[int | str]) -> bool:
    if value.shape is None or value.shape.rank() != len(expected_shape):
        return False
    size_pairs = zip(value.shape, expected_shape)
    return all(
        actual == expected for actual, expected in size_pairs if isinstance(actual, int) and isinstance(expected, int)
    )


def _rename_output(graph: ir.Graph, output: ir.Value, name: str) -> None:
    graph_inputs.rename_conflicting_outputs(graph, [name])
    output.name = name


def _require_head_outputs(matched_names: list[str], wrapper: ModelWrapper, graph: ir.Graph) -> None:
    required_names = [name for name in wrapper.output_names if name == SENTENCE_OUTPUT or name.endswith("logits")]
    if matched_names and set(required_names) <= set(matched_names):
        return
    actual = ", ".join(value.name for value in graph.outputs)
    expected = ", ".join(required_names or wrapper.output_names)
    suggested_class = "AutoModel" if heads.has_task_head(wrapper.spec.model_class) else "with its head"
    raise ModelError(
        f"this file outputs {actual}, but {wrapper.spec.model_class} outputs {expected}: "
        f"name the checkpoint that it was exported from, or pass --model_class {suggested_class}"
    )


class _SentenceModules(torch.nn.Module):
    def __init__(self, wrapper: SentenceTransformerWrapper) -> None:
        super().__init__()
        self.sentence_modules, self.run_modules = wrapper.sentence_modules, wrapper.run_modules

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        """`tensors` are the model's inputs, then its token embeddings."""
        return self.run_modules(tensors[:-1], tensors[-1])


def _append_sentence_modules(model: ir.Model, wrapper: SentenceTransformerWrapper) -> None:
    """Append the checkpoint's pooling modules: most ONNX files of sentence models end at the token embeddings."""
    upgrade.upgrade_opset(model)
    inputs = wrapper.make_inputs(wrapper.info.get_example_shape())
    example_inputs = (*wrapper.to_tensors(inputs), torch.from_numpy(wrapper.compute_outputs(inputs)[TOKEN_OUTPUT]))
    dynamic_axes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},) * len(example_inputs)
    with translate_export_errors("the ONNX exporter"):
        pooling_graph = torch.onnx.export(
            _SentenceModules(wrapper).eval(),
            example_inputs,
            dynamic_shapes=(dynamic_axes,),
            opset_version=model.opset_imports[""],
            verbose=False,
        ).model.graph

    graph = model.graph
    token_embeddings = next(value for value in graph.outputs if value.name == TOKEN_OUTPUT)
    if token_embeddings.dtype != ir.DataType.FLOAT:
        graph.append(ir.node("Cast", [token_embeddings], {"to": int(ir.DataType.FLOAT)}))
        token_embeddings = graph[-1].outputs[0]
    for pooling_input, graph_value in zip(pooling_graph.inputs, [*graph.inputs, token_embeddings]):
        pooling_input.replace_all_uses_with(graph_value)
    result = pooling_graph.outputs.pop()
    for name in list(pooling_graph.initializers):
        weight = pooling_graph.initializers.pop(name)
        weight.name = f"sentence_{name}"
        graph.register_initializer(weight)
    for node in list(pooling_graph):
        pooling_graph.remove(node)
        node.metadata_props.clear()  # They contain stack traces with local paths.
        graph.append(node)
    result.name, result.shape = SENTENCE_OUTPUT, ir.Shape([graph.inputs[0].shape[0], result.shape[-1]])
    graph.outputs.append(result)
