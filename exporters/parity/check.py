"""Compare our pipeline on eager fp32 with the model's own library, from request to response.

Each stage is compared in turn. Postprocessing gets the library's outputs once ours are known to match them, so a near
tie cannot give two different responses.
"""

import contextlib
import copy
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from exporters.error_messages import describe_load_error, is_out_of_memory
from exporters.models.eager_decoder import EagerDecoder
from exporters.models.loading import load_model
from exporters.models.model_wrapper import ModelWrapper
from exporters.parity import comparison
from exporters.parity.generation_references import NEW_TOKEN_COUNT
from exporters.parity.matching_decoder import MatchingDecoder
from exporters.parity.reference import LibraryResult, Reference
from exporters.parity.registry import create_reference
from exporters.pipeline.batch_limits import BatchLimits
from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.request import Arrays, EncodedRequest, Request
from exporters.spec import DECODE, ModelError, Unsupported

PREPROCESSING, MODEL, POSTPROCESSING = "preprocessing", "collation and model", "postprocessing"

logger = logging.getLogger(__name__)


class ParityCase(NamedTuple):
    description: str
    request: Request
    expected: LibraryResult


def check_parity(wrapper: ModelWrapper, pipeline: Pipeline) -> None:
    """Raise `ModelError`, which names the first stage that differs, unless `pipeline` matches the model's library.

    An ONNX file is checked through its checkpoint. Without one it has no library, and is not checked.
    """
    if wrapper.spec.graph and not wrapper.spec.identity:
        return
    spec = wrapper.spec.reference_spec
    generates = pipeline.settings["task"] == "generation"
    spec = replace(spec, stage=DECODE) if generates else spec
    wrapper = wrapper if spec == wrapper.spec else load_model(spec)
    with tempfile.TemporaryDirectory() as sample_directory:
        with _translate_errors(f"the parity check cannot run {spec.name} with its own library"):
            reference = create_reference(wrapper, pipeline, Path(sample_directory))
            cases = _run_library(reference)
        if reference.options != pipeline.options:
            pipeline = type(pipeline)(pipeline.directory, reference.options)
        check = _StageCheck(wrapper, pipeline, reference.library_name, cases)
        del reference  # Frees the library's weights.
        encoded_requests = check.check_preprocessing()
    outputs = check.check_generation(encoded_requests) if generates else check.check_forward_pass(encoded_requests)
    check.check_postprocessing(encoded_requests, outputs)


def _run_library(reference: Reference) -> list[ParityCase]:
    """Omit a request that the library rejects, since it has no expected response. Fail if it rejects half of them."""
    cases, errors = [], []
    for description, request in reference.make_requests().items():
        try:
            cases.append(ParityCase(description, request, reference.run_request(request)))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            logger.warning("The parity check omits %s, which the library rejects: %r", description, error)
            errors.append(error)
    if errors and len(errors) >= len(cases):
        raise errors[0]
    return cases


@dataclass
class _StageCheck:
    wrapper: ModelWrapper
    pipeline: Pipeline
    library_name: str
    cases: list[ParityCase]

    def check_preprocessing(self) -> list[EncodedRequest]:
        with _translate_errors(self._describe_stage(PREPROCESSING)):
            encoded_requests = self.pipeline.preprocess([case.request for case in self.cases])
        for case, encoded in zip(self.cases, encoded_requests, strict=True):
            self._require_match(PREPROCESSING, case, comparison.compare_windows(encoded.windows, case.expected.calls))
        return encoded_requests

    def check_forward_pass(self, encoded_requests: list[EncodedRequest]) -> list[list[Arrays]]:
        """Return each window's outputs, with the library's values in place of ours."""
        recorder: Any = copy.copy(self.pipeline)
        recorder.postprocess = lambda _, window_outputs: window_outputs
        with _translate_errors(self._describe_stage(MODEL)):
            batch_size = _get_batch_size(encoded_requests)
            outputs = recorder.run_encoded([self.wrapper.compute_outputs], encoded_requests, BatchLimits(batch_size))
        for case, encoded, window_outputs in zip(self.cases, encoded_requests, outputs, strict=True):
            for window, actual, call in zip(encoded.windows, window_outputs, case.expected.calls, strict=True):
                difference = comparison.compare_named_arrays(actual, call.outputs)
                omitted = [name for name in call.inputs if name not in window.inputs and not name.endswith("mask")]
                if difference and omitted:
                    self._require_match(PREPROCESSING, case, f"the input {omitted[0]} is missing, and {difference}")
                self._require_match(MODEL, case, difference)
                actual |= {name: value for name, value in call.outputs.items() if name in actual}
        return outputs

    def check_generation(self, encoded_requests: list[EncodedRequest]) -> list[list[Arrays]]:
        """Return each window's new tokens, which the task selects from the library's logits where ours match them."""
        task: Any = self.pipeline.task
        steps = [step for case in self.cases for step in case.expected.steps]
        decoder = MatchingDecoder(EagerDecoder(self.wrapper), steps)
        with _translate_errors(self._describe_stage(MODEL)):
            batch_size = _get_batch_size(encoded_requests)
            outputs = task.generate_token_ids(decoder, encoded_requests, NEW_TOKEN_COUNT, batch_size)
        start = 0
        for case in self.cases:
            error_ratio = decoder.find_model_error(range(start, start + len(case.expected.steps)))
            self._require_match(MODEL, case, comparison.describe_error("logits", error_ratio))
            start += len(case.expected.steps)
        return outputs

    def check_postprocessing(self, encoded_requests: list[EncodedRequest], outputs: list[list[Arrays]]) -> None:
        for case, encoded, window_outputs in zip(self.cases, encoded_requests, outputs, strict=True):
            with _translate_errors(self._describe_stage(POSTPROCESSING)):
                response = {"truncated": False} | self.pipeline.postprocess(encoded, window_outputs)
            difference = comparison.compare_values("response", response, case.expected.response)
            self._require_match(POSTPROCESSING, case, difference)

    def _describe_stage(self, stage: str) -> str:
        return f"the request pipeline of {self.wrapper.spec.name} differs from {self.library_name} in {stage}"

    def _require_match(self, stage: str, case: ParityCase, difference: str) -> None:
        if difference:
            raise ModelError(f"{self._describe_stage(stage)}: for {case.description}, {difference}")


def _get_batch_size(encoded_requests: list[EncodedRequest]) -> int:
    """Return a size that puts the two longest windows in a batch of their own, so that few rows are padded that far."""
    window_count = sum(len(encoded.windows) for encoded in encoded_requests)
    return window_count - 2 if window_count > 3 else window_count


@contextlib.contextmanager
def _translate_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, Unsupported):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ModelError(f"{prefix}: {describe_load_error(error)}") from error
