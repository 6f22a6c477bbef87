"""Generation on ONNX Runtime."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from benchmark.engines.base import Job, SessionGenerator
from benchmark.engines.onnxruntime.diagnostics import (
    compute_provider_share,
    get_operator_placement,
    load_with_capture_fallback,
)
from benchmark.engines.onnxruntime.runtime import require_on_device
from benchmark.engines.onnxruntime.session import CachedSession, open_session
from benchmark.engines.onnxruntime.settings import build_generation_settings, enable_cuda_graph


class OnnxGenerator(SessionGenerator):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        config = self.config
        self.settings = build_generation_settings(job)
        self.operator_placement: dict[str, Counter[str]] = {}
        encoder = self._create_session(job.encoder.artifact, use_cuda_graph=False) if job.encoder else None
        create_decoder = partial(self._create_session, job.artifact)
        decoder, self.capture_error = load_with_capture_fallback(create_decoder, config.cuda_graph)
        self.uses_cuda_graph = config.cuda_graph and not self.capture_error
        device = config.device, config.device_id
        self.session = CachedSession(decoder, encoder, device=device, use_cuda_graph=self.uses_cuda_graph)

    def _create_session(self, graph_path: Path | None, use_cuda_graph: bool) -> Any:
        assert graph_path
        session = open_session(graph_path, enable_cuda_graph(self.settings) if use_cuda_graph else self.settings)
        operator_placement = get_operator_placement(session)
        require_on_device(self.config, operator_placement)
        for provider, operators in operator_placement.items():
            self.operator_placement.setdefault(provider, Counter()).update(operators)
        return session

    def facts(self) -> dict[str, Any]:
        return {
            "providers": " ".join(self.operator_placement),
            "provider_share": compute_provider_share(self.operator_placement, self.config.provider),
            "cuda_graph_used": self.uses_cuda_graph,
            "note": self.capture_error and f"no CUDA graph: {self.capture_error}",
        }
