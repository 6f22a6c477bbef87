"""Capture of a model with `torch.export`, as a graph of ATen operators with dynamic shapes or one fixed shape."""

import torch

from exporters.error_messages import translate_export_errors
from exporters.models.model_wrapper import ModelWrapper
from exporters.spec import PROBE_SHAPES, NeedsFixedShape, Shape
from exporters.torch import guards
from exporters.torch.tracing import is_shape_dependent, make_traceable


def capture_program(wrapper: ModelWrapper, float_type: torch.dtype = torch.float32) -> torch.export.ExportedProgram:
    """Run `torch.export` on the model. Raise `NeedsFixedShape` if no single graph supports every shape."""
    fixed_shape = wrapper.spec.fixed_shape
    if not fixed_shape and any(map(is_shape_dependent, wrapper.modules())):
        raise NeedsFixedShape("this model's computation depends on the input length, so it needs one graph per shape")
    example_inputs = wrapper.to_tensors(wrapper.make_inputs(fixed_shape or wrapper.info.get_example_shape()))
    example_inputs = tuple(tensor.to(float_type) if tensor.is_floating_point() else tensor for tensor in example_inputs)
    axes_by_name = get_axes(wrapper)
    dynamic_axes = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(axes_by_name[name]) if isinstance(size, str)}
        for name in wrapper.input_names
    )
    with (
        torch.no_grad(),
        translate_export_errors("torch.export", may_fix_shape=not fixed_shape and not wrapper.spec.stage),
    ):
        exported_program = torch.export.export(
            make_traceable(wrapper, example_inputs),
            example_inputs,
            dynamic_shapes=(dynamic_axes,),
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    if not guards.supports_all_shapes(exported_program, wrapper):
        raise NeedsFixedShape("this model's code branches on the shape of its input, so it needs one graph per shape")
    return exported_program


def make_compilable(wrapper: ModelWrapper, example_inputs: tuple[torch.Tensor, ...]) -> torch.nn.Module:
    """Return a module for `torch.compile`, which cannot trace the Python and NumPy code in some models' attention."""
    traceable_model = make_traceable(wrapper, example_inputs, keep_stacked=True)
    if not any(map(is_shape_dependent, wrapper.modules())):
        return traceable_model
    module = torch.export.export(traceable_model, example_inputs).module()
    # Longformer reads a flag from its mask. After export only assertions use it, and Inductor fails on those.
    remove_assertions(module)
    return module


def remove_assertions(module: torch.fx.GraphModule) -> None:
    """Erase the runtime assertions of `module`, and the nodes that only they use."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    module.recompile()


def get_axes(wrapper: ModelWrapper) -> dict[str, list[int | str]]:
    """Return the axes of each graph input and then each output: a size for a fixed axis, a name for a dynamic one."""
    if fixed_shape := wrapper.spec.fixed_shape:
        inputs = wrapper.make_inputs(fixed_shape)
        return {name: list(array.shape) for name, array in (inputs | wrapper.compute_outputs(inputs)).items()}
    if wrapper.signature.choice_count and not wrapper.spec.component:
        return {name: [axes[0], "choices", *axes[2:]] for name, axes in wrapper.dimensions.items()}
    return wrapper.dimensions


def get_probe_shapes(wrapper: ModelWrapper) -> list[Shape]:
    """Return the shapes at which the captured graph can be run for analysis."""
    fixed_shape = wrapper.spec.fixed_shape
    return [fixed_shape or wrapper.info.clamp_shape(shape) for shape in PROBE_SHAPES]
