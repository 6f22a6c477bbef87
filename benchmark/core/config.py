"""Config: all the parameters that determine what a cell executes."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from benchmark.core.columns import define_column, get_columns
from benchmark.core.redaction import get_unredacted, redact_secrets, restore_secret
from exporters.data.batching import ARRIVAL, PACKED
from exporters.spec import Device, Precision

TOLERANCES: dict[str, float] = {
    Precision.FP32: 1e-4,
    Precision.FP16: 0.02,
    Precision.BF16: 0.1,
    Precision.INT8: 0.15,
    Precision.INT4: 0.35,
}
TARGET_ERROR, MIXED_TOLERANCE_FACTOR = 0.02, 2
"""A mix may exceed its target error by this factor on the few synthetic inputs that check a deployment."""
EAGER = "torch"
"""The engine that produces the reference outputs and the baseline latency for speedups."""
FORWARD, GENERATE = "forward", "generate"
BASELINE = "baseline"
UNKNOWN_THREADS = 0


class Role(Enum):
    PROBLEM = auto()
    """Defines what is computed."""
    PROCESS = auto()
    """Shared by everything that runs in one process."""
    BUILD = auto()
    """Determines how the artifact is built."""
    RUNTIME = auto()


def define_field(
    role: Role, description: str, default: Any = MISSING, omit_name: bool = False, implicit_values: tuple[str, ...] = ()
) -> Any:
    """Return a dataclass field of Config that is also a results column.

    `format_label` prints the value without the field's name if `omit_name` is set, and omits the field if its value is
    `default` or in `implicit_values`.
    """
    metadata = {"role": role, "omit_name": omit_name, "implicit_values": implicit_values}
    return field(default=default, metadata=define_column(description).metadata | metadata)


PROBLEM, PROCESS, BUILD, RUNTIME = Role


class GenerationOptions(NamedTuple):
    """The options of one Config's generation workload, parsed from its `workload_options`."""

    new_token_count: int


@dataclass(frozen=True)
class Config:
    """The parameters of one benchmark configuration.

    Each field is a results column. A field that does not apply to the engine has its default value. `device` and
    `precision` are strings to compare with `Device` and `Precision`, because stored results can have other values.
    """

    # fmt: off
    model_name: str = define_field(PROBLEM, "The hub id, the directory or the ONNX file", omit_name=True)
    engine: str = define_field(RUNTIME, "The engine", omit_name=True)
    device: str = define_field(PROCESS, "`cpu`, `cuda`, `mps`, or a provider's device", Device.CPU.value,
        omit_name=True)
    precision: str = define_field(RUNTIME, "The requested precision", Precision.FP32.value, omit_name=True)
    inputs: int = define_field(PROBLEM, "The input count, as in `-i`", 1)
    threads: int = define_field(PROCESS, "The thread count; 0 if unknown, as in upstream's oldest files", 1)
    model_class: str = define_field(PROBLEM, "The class that selects the model's head", "AutoModel", omit_name=True)
    custom_layer_num: int = define_field(PROBLEM, "The layer count of `--force_num_layers`", 0)
    random_weights: bool = define_field(PROBLEM, "The weights were random, with a fixed seed", False)
    revision: str = define_field(PROBLEM, "The requested hub revision", "")
    component: str = define_field(PROBLEM, "The submodule that ran in isolation", "")
    model_source: str = define_field(BUILD, "`tf` if the ONNX graph was exported from TensorFlow", "pt")
    device_id: int = define_field(PROCESS, "The GPU index", 0)
    provider: str = define_field(RUNTIME, "The requested execution provider", "", omit_name=True,
        implicit_values=("CPUExecutionProvider", "CUDAExecutionProvider"))
    provider_options: str = define_field(RUNTIME, "The execution provider's options", "")
    recipe: str = define_field(BUILD, "The int8 recipe", "", omit_name=True, implicit_values=("per_token",))
    optimizer: str = define_field(BUILD, "How the graph was fused", "", omit_name=True, implicit_values=("by_script",))
    switches: str = define_field(BUILD, "The fusion switches", "", omit_name=True)
    io_binding: bool = define_field(RUNTIME, "Inputs and outputs were bound to the device", False)
    cuda_graph: bool = define_field(RUNTIME, "A CUDA graph was requested", False)
    tf32: bool = define_field(PROCESS, "TF32 arithmetic was allowed", False)
    fast_math: bool = define_field(RUNTIME, "Matrix multiplications used bf16 on an Arm CPU", False)
    compile_mode: str = define_field(RUNTIME, "torch.compile's mode, or OpenVINO's `any_shape`", "", omit_name=True,
        implicit_values=("default",))
    triton_url: str = define_field(RUNTIME, "The server that ran the model", "")
    adapter: bool = define_field(PROBLEM, "A PEFT adapter was merged into the weights", False)
    engine_options: str = define_field(RUNTIME, "The engine's options that have no column, as a JSON object", "")
    workload: str = define_field(PROBLEM, "The workload that one timed call executes", FORWARD, omit_name=True,
        implicit_values=(GENERATE,))
    workload_options: str = define_field(PROBLEM, "The workload's options, as a JSON object", "")
    environment: str = define_field(RUNTIME, "`baseline` for the rows of `--baseline_python`", "", omit_name=True)
    data: str = define_field(PROBLEM, "The name of the `--data` file or directory", "")
    data_id: str = define_field(PROBLEM, "A fingerprint of the rows sampled from `--data`", "")
    batching: str = define_field(PROBLEM, "How those rows were batched, as in `--batching`", "", omit_name=True,
        implicit_values=("sorted",))
    calibration_id: str = define_field(BUILD, "A fingerprint of the rows of `--calibration_data`", "")
    reference: str = define_field(BUILD, "The checkpoint that an ONNX file is validated and ranked against", "")
    instances: int = define_field(RUNTIME, "The number of concurrent instances, each with `threads` threads", 1)
    target_error: float = define_field(BUILD, "The maximum relative error requested for `mixed`", 0.0)
    prompt: str = define_field(PROBLEM, "The prefixes of `--prompt`, as a JSON list", "")
    request_rate: float = define_field(PROBLEM, "Poisson arrivals per second, as in `--request_rate`; 0 without load",
        0.0)
    max_batch_tokens: int = define_field(RUNTIME, "The token limit of a batch under load; 0 is the device's default", 0)
    speculative_tokens: int = define_field(RUNTIME, "The maximum draft length of `--speculative_tokens`; 0 is off", 0)
    # fmt: on

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Config":
        """Create a Config from `values`, ignoring unknown keys and None values."""
        columns = (column for column in CONFIG_COLUMNS.values() if values.get(column.name) is not None)
        return cls(**{column.name: column.kind(values[column.name]) for column in columns})

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(json.dumps(self.get_non_default_values(), sort_keys=True).encode()).hexdigest()[:10]

    def get_non_default_values(self) -> dict[str, Any]:
        return {name: value for name, value in self.to_dict().items() if value != DEFAULTS.get(name)}

    def to_dict(self, names: tuple[str, ...] = ()) -> dict[str, Any]:
        """Return the values of the fields in `names`, or of all fields if `names` is empty."""
        return {name: getattr(self, name) for name in names or CONFIG_FIELDS}

    def reset_roles(self, *roles: Role) -> "Config":
        """Return a copy in which every field with one of `roles` has its default value."""
        return replace(self, **{name: DEFAULTS.get(name, "") for role in roles for name in get_role_fields(role)})

    def reset_data_fields(self) -> "Config":
        """Return a copy with the default values of the fields that need `--data`, except a packed graph."""
        batching = PACKED if self.is_packed else ""
        return replace(self, data="", data_id="", batching=batching, request_rate=0.0, max_batch_tokens=0)

    def reset_request_rate(self) -> "Config":
        """Return a copy without `request_rate`: the key that one Config's cells at all rates share."""
        return replace(self, request_rate=0.0)

    def option(self, name: str) -> Any:
        """Return the unredacted value of the engine or workload option `name`. Raise KeyError if there is none."""
        for options_json in filter(None, (self.engine_options, self.workload_options)):
            options = json.loads(get_unredacted(options_json))
            if name in options:
                return (
                    get_unredacted(restore_secret(name, options[name]))
                    if isinstance(options[name], str)
                    else options[name]
                )
        raise KeyError(name)

    @cached_property
    def generation(self) -> GenerationOptions:
        """The generation options. Raises KeyError unless `is_generation`."""
        return GenerationOptions(new_token_count=self.option("generate"))

    @property
    def prompts(self) -> tuple[str, ...]:
        """The parsed `prompt`, for `PipelineOptions.prompts`."""
        return tuple(json.loads(self.prompt)) if self.prompt else ()

    @property
    def model(self) -> str:
        """The reference checkpoint, or else `model_name`. Configs of one model are measured and ranked together."""
        return self.reference or self.model_name

    @property
    def is_packed(self) -> bool:
        return self.batching == PACKED

    @property
    def batch_order(self) -> str:
        """The order of the rows in batches. Packing changes how a batch is computed, and not which rows it has."""
        return ARRIVAL if self.is_packed else self.batching

    @property
    def is_generation(self) -> bool:
        return self.workload == GENERATE

    @property
    def is_on_local_gpu(self) -> bool:
        return self.device == Device.CUDA and not self.is_remote

    @property
    def is_remote(self) -> bool:
        """Whether the model runs on a server, in which case this host's cores, memory and GPU are irrelevant."""
        return bool(self.triton_url)

    @property
    def is_eager(self) -> bool:
        return self.engine == EAGER and self.precision == Precision.FP32 and not self.speculative_tokens

    @property
    def tolerance(self) -> float:
        """The default maximum relative error."""
        if self.precision == Precision.MIXED:
            return max(self.target_error, TOLERANCES[Precision.FP32])
        tolerance = TOLERANCES[self.precision]
        if self.tf32 or "enable_gelu_approximation" in self.switches:
            tolerance = max(tolerance, TOLERANCES[Precision.FP16])
        if self.fast_math:
            tolerance = max(tolerance, TOLERANCES[Precision.BF16])
        return tolerance

    @property
    def deployment_tolerance(self) -> float:
        """The maximum relative error with which a bundle or a plan reproduces its check inputs."""
        return max(self.tolerance, self.target_error * MIXED_TOLERANCE_FACTOR)

    def redact_secrets(self, message: str) -> str:
        """Remove the secrets of this Config's options from an engine's `message`."""
        for value in (self.provider_options, self.triton_url, self.engine_options, self.workload_options):
            message = redact_secrets(message, value)
        return message


def get_role_fields(role: Role) -> tuple[str, ...]:
    return tuple(config_field.name for config_field in fields(Config) if config_field.metadata["role"] is role)


CONFIG_COLUMNS = get_columns(Config)
CONFIG_FIELDS = tuple(CONFIG_COLUMNS)
PROBLEM_FIELDS = get_role_fields(PROBLEM)
PROBLEM_KEY = tuple({"model_name": "model", "batching": "batch_order"}.get(name, name) for name in PROBLEM_FIELDS)
"""Configs with equal values for these attributes solve the same problem, and are ranked against each other."""
DEFAULTS = {
    config_field.name: config_field.default for config_field in fields(Config) if config_field.default is not MISSING
}
CHECKPOINT_DERIVED_FIELDS = ("model_class", "inputs", "adapter")
"""Fields that can be inferred from a checkpoint. Rows of a model that failed to load may have the defaults instead."""


def format_label(config: Config, excluded_fields: tuple[str, ...] = ("model_name",)) -> str:
    """Return a short label that distinguishes `config` from any other Config, such as `torch int8 threads=2`."""
    tokens = []
    for config_field in fields(config):
        name, value = config_field.name, getattr(config, config_field.name)
        if name == "batching" and config.is_packed and "engine" not in excluded_fields:
            tokens.append(PACKED)  # It also distinguishes the candidates for one problem.
            continue
        if name in excluded_fields:
            continue
        if name == "batching":
            value = config.batch_order
        if name == "io_binding":
            if config.provider and not value and not config.request_rate:
                tokens.append("no_io_binding")
        elif name == "reference" and value and "model_name" in excluded_fields:
            tokens.insert(0, config.model_name)  # The file name distinguishes it from its reference checkpoint's rows.
        elif name == "threads":
            tokens.append(f"threads={value or 'unknown'}")
        elif name == "request_rate" and value:
            tokens.append(f"request_rate={value:.10g}")
        elif name in ("engine_options", "workload_options") and value:
            tokens += [f"{key}={option_value}" for key, option_value in json.loads(value).items()]
        elif name == "precision" or value not in (config_field.default, *config_field.metadata["implicit_values"]):
            named_value = name if value is True else f"{name}={value}"
            tokens.append(value if config_field.metadata["omit_name"] else named_value)
    return " ".join(tokens)
