"""The options and build steps of a fused ONNX graph, shared by every engine that runs one."""

import itertools
from dataclasses import dataclass, replace

from benchmark.core.config import Config
from benchmark.core.errors import UsageError
from benchmark.core.options import Options, define_switch, get_option_declaration, get_option_fields, option
from benchmark.core.sweep import ENGINE, MODEL, Sweep
from benchmark.engines.entry import Entry, build_graph_spec, get_missing_library_message
from benchmark.engines.onnxruntime.providers import CPU, CUDA
from benchmark.measure import host
from exporters.cache.store import BuildStep
from exporters.data.base import DataSource
from exporters.models.layout import is_onnx_file
from exporters.onnx.steps import graph_steps
from exporters.precision.policy import QUANTIZED_PRECISIONS
from exporters.spec import DECODE, Device, ModelSpec

FUSION_GROUP = "fusion switches, for -o by_script"
# fmt: off
DIFFUSION_FLAGS = (
    "disable_group_norm", "disable_skip_group_norm", "disable_packed_kv", "disable_packed_qkv", "disable_bias_add",
    "disable_bias_splitgelu", "disable_nhwc_conv", "use_group_norm_channels_first",
)
# fmt: on
REJECTED_FLAGS = {
    "enable_gemm_fast_gelu": "GemmFastGelu is an operator of the ROCm provider, which ONNX Runtime no longer ships",
    "disable_shape_inference": "fusion reads shapes from a trial run, so there is no symbolic inference to turn off",
    **dict.fromkeys(DIFFUSION_FLAGS, "it is for diffusion models, which this suite does not run"),
}


@dataclass(frozen=True)
class GraphOptions(Options):
    unsupported_flags = REJECTED_FLAGS
    mutually_exclusive = (
        ("use_mask_index", "use_raw_attention_mask", "no_attention_mask"),
        ("disable_attention", "use_multi_head_attention"),
        ("disable_attention", "use_mask_index"),
        ("disable_attention", "no_attention_mask"),
        ("disable_gelu", "enable_gelu_approximation"),
    )

    # fmt: off
    model_source: str = option(MODEL, str, "pt", "export ONNX from PyTorch, or through TensorFlow",
        choices=("pt", "tf"))
    optimizer_info: tuple[str, ...] | None = option(ENGINE, str, None,
        "offline fusion: one or more of %(choices)s (default: by_script, and none for an ONNX file)",
        short="-o", many=True, choices=("by_script", "by_ort", "no_opt"), bare=("by_script",), metavar="HOW")
    disable_attention: bool = define_switch(FUSION_GROUP, "leave attention unfused")
    use_multi_head_attention: bool = define_switch(FUSION_GROUP, "MultiHeadAttention instead of the packed Attention")
    use_raw_attention_mask: bool = define_switch(FUSION_GROUP,
        "pass the full mask, correct for any padding (the default)")
    use_mask_index: bool = define_switch(FUSION_GROUP, "pass each row's length; correct only for right padding")
    no_attention_mask: bool = define_switch(FUSION_GROUP,
        "ignore the mask input; correct only for batches without padding")
    disable_rotary_embeddings: bool = define_switch(FUSION_GROUP, "no RotaryEmbedding")
    disable_embed_layer_norm: bool = define_switch(FUSION_GROUP, "no EmbedLayerNormalization")
    disable_skip_layer_norm: bool = define_switch(FUSION_GROUP, "no SkipLayerNormalization")
    disable_bias_skip_layer_norm: bool = define_switch(FUSION_GROUP, "keep the bias out of SkipLayerNormalization")
    disable_layer_norm: bool = define_switch(FUSION_GROUP, "layer normalization as elementary operators")
    disable_gelu: bool = define_switch(FUSION_GROUP, "GELU as elementary operators")
    disable_bias_gelu: bool = define_switch(FUSION_GROUP, "keep the bias out of GELU")
    enable_gelu_approximation: bool = define_switch(FUSION_GROUP, "FastGelu, the tanh form, in place of exact GELU")
    fuse_all: bool = define_switch(FUSION_GROUP,
        "on the CPU too, SkipLayerNormalization and BiasGelu, which are slower there")
    # fmt: on

    @property
    def switches(self) -> list[str]:
        fields = (field for field in get_option_fields(self) if get_option_declaration(field).group == FUSION_GROUP)
        return [field.name for field in fields if getattr(self, field.name)]

    def get_optimizers(self, model: str) -> tuple[str, ...]:
        return self.optimizer_info or ("no_opt" if is_onnx_file(model) else "by_script",)

    def check_conflicts(self, sweep: Sweep, is_applicable: bool) -> None:
        optimizers = {optimizer for model in sweep.model.models for optimizer in self.get_optimizers(model)}
        for name in self.switches:
            is_implied_by_no_opt = optimizers == {"no_opt"} and name.startswith(("disable_", "use_raw_"))
            if not is_applicable or not ("by_script" in optimizers or is_implied_by_no_opt):
                raise UsageError(f"--{name} needs -e onnxruntime with -o by_script")


class GraphEntry(Entry):
    @property
    def supports_onnx_files(self) -> bool:
        return True

    def expand_configs(self, config: Config, sweep: Sweep) -> list[Config]:
        options = sweep.get_options(GraphOptions)
        switches = " ".join(name for name in options.switches if name != "use_raw_attention_mask")
        config = replace(config, model_source="pt" if is_onnx_file(config.model_name) else options.model_source)
        optimizers = options.get_optimizers(config.model_name)
        return [
            replace(config, recipe=recipe, optimizer=optimizer, switches=switches if optimizer == "by_script" else "")
            for recipe, optimizer in itertools.product(sweep.compute.get_recipes(config.precision), optimizers)
        ]

    def validate_config(self, config: Config) -> None:
        if config.model_source == "tf" and (missing_message := get_missing_library_message("tf2onnx", "tensorflow")):
            raise UsageError(f"--model_source tf: {missing_message}")

    def build_steps(self, config: Config, model: ModelSpec, calibration: DataSource) -> list[BuildStep]:
        # Other providers need standard ONNX operators, not ONNX Runtime's contrib operators.
        target = config.device if config.provider in ("", CPU, CUDA) else "standard"
        spec = build_graph_spec(config, target)
        if (model.stage, target) == (DECODE, Device.CPU) and config.precision in QUANTIZED_PRECISIONS:
            spec = replace(spec, host=host.describe_cpu())
        return graph_steps(model, spec, calibration)
