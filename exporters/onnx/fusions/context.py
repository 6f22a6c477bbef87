"""The state that every graph-rewriting pass receives."""

from exporters.onnx.graph import GraphBuilder
from exporters.onnx.graph_runner import GraphRunner
from exporters.spec import DECODE, Device, GraphSpec

CPU_IMPLIED_SWITCHES = ("disable_skip_layer_norm", "disable_bias_gelu")
"""These fused CPU kernels are slower than the unfused operators, except in a decode step, where fewer is faster."""


class RewriteContext(GraphBuilder):
    """A `GraphBuilder` with the requested `GraphSpec` and a `GraphRunner` for the same graph."""

    def __init__(self, runner: GraphRunner, spec: GraphSpec) -> None:
        super().__init__(runner.model.graph)
        self.runner = runner
        self.spec = spec
        self.columns: dict[str, int] = {}
        """Result columns that the passes report."""

    @property
    def uses_padding_bias(self) -> bool:
        """Whether padding becomes a bias. CUDA's fused attention kernels accept a bias but no padding mask."""
        return self.spec.target == Device.CUDA and not self.has_switch("use_mask_index") and not self.spec.is_packed

    def has_switch(self, switch: str) -> bool:
        return switch in self.spec.switches or self.is_switch_implied(switch)

    def is_switch_implied(self, switch: str) -> bool:
        is_cpu_forward_pass = self.spec.target == Device.CPU and self.spec.stage != DECODE
        return is_cpu_forward_pass and "fuse_all" not in self.spec.switches and switch in CPU_IMPLIED_SWITCHES
