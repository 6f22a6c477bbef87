"""Preloaded by the tests' fork server, so that its workers inherit library state that each would otherwise rebuild."""

import functools
import importlib

import torch
import torch._inductor.config
from torch.onnx._internal._lazy_import import onnxscript_apis
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

LAZILY_IMPORTED_MODULES = (
    "exporters.onnx.export",
    "onnxscript.optimizer",
    "sentence_transformers",
    "transformers.pipelines",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama")),
)
DYNAMIC_SHAPES = [{0: torch.export.Dim.DYNAMIC}]

for module_name in LAZILY_IMPORTED_MODULES:
    importlib.import_module(module_name)

get_checkpoint_conversion_mapping("bert")  # The first call compiles the patterns of every architecture.

# Otherwise each export parses the source of every operator in onnxscript's library.
onnxscript_apis.get_torchlib_ops = functools.cache(onnxscript_apis.get_torchlib_ops)
torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(2, 3),), dynamic_shapes=DYNAMIC_SHAPES, verbose=False)

# Otherwise Inductor compiles a probe for each instruction set of the CPU, and loads it in a new interpreter.
torch._inductor.config.cpp.vec_isa_ok = True
