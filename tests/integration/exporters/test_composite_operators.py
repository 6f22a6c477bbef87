"""The replacement of composite operators, which lets an ONNX export skip decomposition."""

import torch

from exporters.onnx.composite_operators import replace_composite_operators

VALUES = torch.tensor([-1.5, 0.0, 0.5, 2.5])


class MaskModule(torch.nn.Module):
    def forward(self, values):
        mask = (values.to(torch.bool) & (values < 2)) | (values > 2)
        return mask.to("cpu") * values.to(torch.int64)


class InPlaceModule(torch.nn.Module):
    def forward(self, values):
        doubled = values * 2
        doubled.to(torch.float32, copy=True).add_(1)
        return doubled


def export_with_replacements(module):
    exported_program = torch.export.export(module, (VALUES,))
    replace_composite_operators(exported_program.graph_module)
    return exported_program


def test_mask_operators_are_replaced_and_output_is_unchanged():
    exported_program = export_with_replacements(MaskModule())
    call_nodes = [node for node in exported_program.graph.nodes if node.op == "call_function"]
    operator_names = {node.target.overloadpacket.__name__ for node in call_nodes}
    assert operator_names.isdisjoint({"to", "__and__", "__or__"})
    torch.testing.assert_close(exported_program.module()(VALUES), torch.tensor([-1, 0, 0, 2]))


def test_copy_is_kept_when_it_is_modified_in_place():
    torch.testing.assert_close(export_with_replacements(InPlaceModule()).module()(VALUES), VALUES * 2)
