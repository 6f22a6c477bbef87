"""An engine that adds an option and a build step. Its artifact is the exported graph with rounded weights."""

from dataclasses import dataclass

from benchmark.core.options import Options, option
from benchmark.engines.base import Engine
from benchmark.engines.registry import Entry
from exporters.onnx.steps import graph_steps
from exporters.spec import GraphSpec, Unsupported
from exporters.steps import from_model


@dataclass(frozen=True)
class Rounding(Options):
    decimals: tuple[int, ...] = option("rounding", int, (7,), "decimals to keep of each weight", limits=(0, 9))


def build_rounded_graph(output_directory, exported, model, decimals):
    import onnx

    graph = onnx.load(exported.path)
    for weight in graph.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT and weight.dims:
            rounded = onnx.numpy_helper.to_array(weight).round(decimals)
            weight.CopyFrom(onnx.numpy_helper.from_array(rounded, weight.name))
    onnx.save(graph, output_directory / "rounded.pb")
    return {"file": "rounded.pb"}


class RoundedEngine(Engine):
    @classmethod
    def check(cls, config):
        if (config.device, config.precision) != ("cpu", "fp32"):
            raise Unsupported("this engine runs on the CPU, in fp32")

    def __init__(self, job):
        import onnxruntime

        super().__init__(job)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = job.config.threads
        self.session = onnxruntime.InferenceSession(job.artifact.read_bytes(), options, ["CPUExecutionProvider"])

    def bind(self, inputs):
        self.inputs = inputs

    def run(self):
        self.results = self.session.run(self.job.output_names, self.inputs)

    def outputs(self):
        return self.results

    def facts(self):
        return {"providers": "CPUExecutionProvider"}


class RoundedEntry(Entry):
    def build_steps(self, config, model, calibration):
        [export] = graph_steps(model, GraphSpec(optimizer="no_opt"), calibration)
        return [
            from_model(model, "rounded", f"{__name__}:build_rounded_graph", config.option("decimals"), needs=(export,))
        ]


entry = RoundedEntry(f"{__name__}:RoundedEngine", library="onnxruntime", options=(Rounding,))
