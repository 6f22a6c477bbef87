"""A pipeline and a session for tests of batching, which need neither torch nor transformers."""

import json
import threading

import numpy as np

from exporters.pipeline.batch_limits import BatchLimits
from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.request import EncodedRequest, Request, RequestError, Window
from exporters.pipeline.sampling import GREEDY, DecodingOptions
from exporters.pipeline.settings import SETTINGS_FILENAME, PipelineOptions

TIMEOUT_SECONDS = 30


def generate_responses(task, decoder, requests, max_new_tokens, batch_size=1, sampling=GREEDY):
    """Return the responses to a list of requests, after asserting that the dynamic batcher gives the same."""
    from exporters.pipeline.batcher import BatcherOptions, DynamicBatcher

    pipeline, decoding = Pipeline(task.directory, task.options), DecodingOptions(max_new_tokens, sampling)
    pipeline.task = task
    encoded_requests = pipeline.preprocess(requests, decoding)
    responses = pipeline.run_encoded([decoder], encoded_requests, BatchLimits(batch_size), decoding)
    with DynamicBatcher(pipeline, [decoder], BatcherOptions(batch_size)) as batcher:
        futures = [batcher.submit(request, max_new_tokens, sampling) for request in requests]
    assert [future.result(0) for future in futures] == responses
    return responses


class DigitTask:
    """Each word of a text is a window, and each of its digits a token. The response has each window's outputs."""

    def preprocess(self, request, *_):
        if not request.sources[0].replace(" ", "").isdigit():
            raise RequestError("is not a number")
        words = request.sources[0].split()
        return EncodedRequest([Window({"input_ids": np.array(list(map(int, word)))}, len(word)) for word in words])

    def postprocess(self, encoded, outputs):
        words = ["".join(map(str, window_outputs["echo"])) for window_outputs in outputs]
        if "88" in words:
            raise ArithmeticError("postprocessing fails for 88")
        return {"text": " ".join(words)}


def create_digit_pipeline(directory, options=PipelineOptions(), **overrides):  # noqa: B008
    settings = {"task": "raw", "modality": "vision", "input_names": ["input_ids"], "pad_token": -1}
    settings |= {"padding_side": "right", "allows_padding": True, "sequence_axes": {"echo": [1]}}
    settings["encoder"] = {"image_shape": [], "trust_remote_code": False}
    (directory / SETTINGS_FILENAME).write_text(json.dumps(settings))
    pipeline = Pipeline(directory, options)
    pipeline.settings.update(overrides)
    pipeline.task = DigitTask()
    return pipeline


def make_request(text):
    return Request((text,))


class EchoSession:
    """Returns its input in a buffer that it reuses, and fails for a batch with the token 9.

    While `gate` is clear, a call blocks after it has released `entered`.
    """

    def __init__(self):
        self.batches, self.error = [], None
        self.gate, self.entered = threading.Event(), threading.Semaphore(0)
        self.gate.set()
        self.buffer = np.zeros((16, 64), np.int64)

    def __call__(self, inputs):
        self.entered.release()
        assert self.gate.wait(TIMEOUT_SECONDS)
        tokens = inputs["input_ids"]
        self.batches.append(["".join(str(token) for token in row if token >= 0) for row in tokens])
        self.shape = tokens.shape
        if self.error or (tokens == 9).any():
            raise self.error or IndexError("the model fails for 9")
        output = self.buffer[: tokens.shape[0], : tokens.shape[1]]
        output[:] = tokens
        return {"echo": output}

    def block_instance(self, batcher):
        """Submit the request "0", and return its future once this session is blocked in it."""
        self.gate.clear()
        self.entered = threading.Semaphore(0)
        future = batcher.submit(make_request("0"))
        assert self.entered.acquire(timeout=TIMEOUT_SECONDS)
        return future
