"""Generation in TensorFlow, with the KV cache in variables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from benchmark.engines.base import Generator, Job
from benchmark.engines.tensorflow.runtime import TensorFlowBase
from benchmark.engines.tensorflow.session import SavedModelSession
from exporters.spec import CONVOLUTION_STATE, PAST_PREFIX, PRESENT_PREFIX, STATE_SPECULATION_REASON


class TensorFlowGenerator(TensorFlowBase, Generator):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert job.artifact
        self.session = SavedModelSession(job.artifact, self.device)
        self.signature = self.session.signature
        self.encoder_outputs: dict[str, Any] = {}
        if job.encoder and job.encoder.artifact:
            self.encoder_session = SavedModelSession(job.encoder.artifact, self.device)
            encoder = self.encoder_session.serving_function
            self.encoder = tf.function(lambda inputs: encoder(**inputs), jit_compile=self.uses_xla, autograph=False)

    def allocate(self, rows: int, capacity: int) -> None:
        with tf.device(self.device):
            cache = {
                name: tf.Variable(tf.zeros((rows, *(size or capacity for size in spec.shape[1:])), spec.dtype))
                for name, spec in self.signature.items()
                if name.startswith(PAST_PREFIX)
            }

        def decode_step(step_inputs: dict[str, tf.Tensor]) -> list[tf.Tensor]:
            past = {name: variable.read_value() for name, variable in cache.items()}
            inputs = step_inputs | past | {"span": [capacity]}
            arguments = {name: tf.cast(inputs[name], spec.dtype) for name, spec in self.signature.items()}
            outputs = self.session.serving_function(**arguments)
            for name, variable in cache.items():
                variable.assign(tf.cast(outputs[name.replace(PAST_PREFIX, PRESENT_PREFIX)], variable.dtype))
            return [outputs["logits"], outputs["next_ids"]]

        self.decode_step = tf.function(decode_step, jit_compile=self.uses_xla, autograph=False)

    def encode(self, inputs: Mapping[str, Any]) -> None:
        with tf.device(self.device):
            input_specs = self.encoder_session.signature.items()
            self.encoder_outputs = self.encoder({name: tf.cast(inputs[name], spec.dtype) for name, spec in input_specs})
            if "encoder_lengths" in self.signature:
                self.encoder_outputs["encoder_lengths"] = tf.constant(inputs["attention_mask"].sum(1))

    def get_speculation_unsupported_reason(self) -> str:
        return STATE_SPECULATION_REASON if f"{PAST_PREFIX}{CONVOLUTION_STATE}_0" in self.signature else ""

    def advance(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        return self._run_step(tokens, positions, lengths, lengths[:, None] - 1 - positions[:, :1])

    def verify_tokens(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        return self._run_step(tokens, positions, lengths, positions - positions[:, :1]).reshape(tokens.shape)

    def _run_step(self, tokens: Any, positions: Any, lengths: Any, logit_indices: Any) -> Any:
        with tf.device(self.device):
            feed = {"input_ids": tokens, "position_ids": positions, "lengths": lengths, "logit_indices": logit_indices}
            tensors = {name: tf.constant(array, tf.int64) for name, array in feed.items()}
            self.results = self.decode_step(tensors | self.encoder_outputs)
        return self.results[1].numpy().astype(np.int64)

    def logits(self) -> Any:
        return np.asarray(self.results[0].numpy(), np.float32)


class XlaGenerator(TensorFlowGenerator):
    uses_xla = True
