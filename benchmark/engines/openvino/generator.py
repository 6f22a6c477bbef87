"""Generation on OpenVINO."""

from typing import Any

from benchmark.core.config import Config
from benchmark.engines.base import Job, SessionGenerator
from benchmark.engines.openvino import runtime
from benchmark.engines.openvino.session import OpenVinoDecoder
from exporters.precision.policy import QUANTIZED_PRECISIONS


class OpenVinoGenerator(SessionGenerator):
    @classmethod
    def check(cls, config: Config) -> None:
        runtime.OpenVino.check(config)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        decoder = runtime.compile_job(job)
        self.is_quantized = self.config.precision in QUANTIZED_PRECISIONS
        count_types = runtime.count_weight_types if self.is_quantized else runtime.count_matmul_types
        runtime.require_precision(self.config.precision, count_types(decoder))
        self.session = OpenVinoDecoder(decoder, job.encoder and runtime.compile_job(job.encoder))

    def facts(self) -> dict[str, Any]:
        notes = []
        if group_size := runtime.get_activation_group_size(self.config):
            notes.append(f"activations are quantized to 8 bits in groups of {group_size}")
        elif self.is_quantized and self.config.recipe != "per_tensor":
            notes.append("this CPU has no VNNI, so the decoder's quantized weights are multiplied in fp32")
        if "past_key_0" in self.session.present_names:
            notes.append("this model's attention is unfused, so each step copies the KV cache")
        return {"providers": runtime.PROVIDER, "note": "; ".join(notes)}
