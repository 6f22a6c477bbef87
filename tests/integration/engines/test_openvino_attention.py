"""The OpenVINO decoder session on a graph of one attention layer, against a NumPy loop with no KV cache."""

import copy
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import pytest

from benchmark.engines.openvino.session import OpenVinoDecoder, compile_graph
from exporters.cache.store import Artifact
from exporters.onnx.graph import INT32, INT64, GraphBuilder
from exporters.onnx.openvino.build import build_generation_graph
from exporters.onnx.serialization import IR_VERSION, OPSET, save_model

HEAD_COUNT, KV_HEAD_COUNT, VOCABULARY_SIZE, CAPACITY, SCALE = 4, 2, 50, 70, 0.3
SETTINGS = {"compute_type": "f32", "threads": 1}


class Layer(NamedTuple):
    """A model whose embedding is the packed query, key and value, and whose logits are the attention's output."""

    head_size: int = 16
    window: int = 0
    softcap: float = 0.0
    has_sinks: bool = False
    rotary_size: int = 0

    def make_weights(self):
        random = np.random.default_rng(0)
        table = random.standard_normal((VOCABULARY_SIZE, HEAD_COUNT + 2 * KV_HEAD_COUNT, self.head_size), np.float32)
        angles = random.standard_normal((CAPACITY, self.rotary_size // 2), np.float32)
        return table, angles, 2 + random.standard_normal(HEAD_COUNT, np.float32)

    def compute_logits(self, tokens):
        """Return the attention's output at the last of `tokens`."""
        table, angles, sinks = self.make_weights()
        states, half = table[tokens], self.rotary_size // 2
        rotated = states[:, :-KV_HEAD_COUNT]
        pairs = (rotated[..., :half] + 1j * rotated[..., half : 2 * half]) * np.exp(1j * angles[: len(tokens), None])
        rotated[..., : 2 * half] = np.concatenate([pairs.real, pairs.imag], -1)
        states, outputs = states[-self.window :], []
        for head in range(HEAD_COUNT):
            key_index = HEAD_COUNT + head * KV_HEAD_COUNT // HEAD_COUNT
            scores = states[:, key_index] @ states[-1, head] * SCALE
            weights = np.exp(self.softcap * np.tanh(scores / self.softcap) if self.softcap else scores)
            total = weights.sum() + self.has_sinks * np.exp(sinks[head])
            outputs.append(weights / total @ states[:, key_index + KV_HEAD_COUNT])
        return np.concatenate(outputs)

    def build_model(self):
        table, angles, sinks = self.make_weights()
        tokens, positions = (ir.val(name, INT64, ["rows", "tokens"]) for name in ("input_ids", "position_ids"))
        lengths, span = ir.val("lengths", INT32, ["rows"]), ir.val("span", INT32, [1])
        logit_indices = ir.val("logit_indices", INT64, ["rows", "logits"])
        cache_shape = ["rows", KV_HEAD_COUNT, "capacity", self.head_size]
        cache = [ir.val(name, ir.DataType.FLOAT, cache_shape) for name in ("past_key_0", "past_value_0")]
        inputs = [tokens, positions, lengths, span, logit_indices, *cache]
        builder = GraphBuilder(ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSET}, name="layer"))
        packed = builder.add_op("Gather", table.reshape(VOCABULARY_SIZE, -1), tokens)
        operands = [packed, None, None, *cache, builder.add_op("Sub", lengths, np.int32(1), dtype=INT32), span]
        operands += [np.cos(angles), np.sin(angles)] if self.rotary_size else [None, None]
        result, *present = builder.add_node(
            "com.microsoft::GroupQueryAttention",
            [*operands, None, None, sinks if self.has_sinks else None],
            output_count=3,
            num_heads=HEAD_COUNT,
            kv_num_heads=KV_HEAD_COUNT,
            scale=SCALE,
            softcap=self.softcap,
            local_window_size=self.window or -1,
            do_rotary=int(self.rotary_size > 0),
        ).outputs
        selected = builder.add_op("GatherND", result, builder.add_op("Unsqueeze", logit_indices, [2]), batch_dims=1)
        logits = builder.add_op("Flatten", selected, axis=2)
        next_ids = builder.add_op("ArgMax", logits, axis=1, keepdims=0, dtype=INT64)
        for value, name in zip(
            (logits, next_ids, *present), ("logits", "next_ids", "present_key_0", "present_value_0")
        ):
            value.name = name
            builder.graph.outputs.append(value)
        return ir.Model(builder.graph, ir_version=IR_VERSION)


def open_session(layer, directory):
    source = Artifact(directory, save_model(layer.build_model(), directory, {"columns": {}}))
    (output_directory := directory / "openvino").mkdir()
    graph_path = output_directory / build_generation_graph(output_directory, source)["file"]
    return OpenVinoDecoder(compile_graph(graph_path, SETTINGS), None)


def run_prompt(session, tokens, lengths):
    positions = np.tile(np.arange(max(lengths)), (len(lengths), 1))
    return session.advance(tokens[:, : max(lengths)], positions, np.array(lengths, np.int32))


def assert_logits_match(session, layer, sequences):
    expected = np.stack([layer.compute_logits(sequence) for sequence in sequences])
    np.testing.assert_allclose(session.logits(), expected, atol=2e-5)


FEATURES = {"window": 5, "has_sinks": True}
LAYERS = {
    "plain": (Layer(), True),
    "window_sinks_rotary": (Layer(**FEATURES, rotary_size=16), True),
    "long_window_partial_rotary": (Layer(48, window=33, rotary_size=16), True),
    "softcap": (Layer(softcap=1.5, rotary_size=16), False),
    "small_heads_window_sinks": (Layer(8, **FEATURES), False),
}
"""Each layer, and whether PagedAttention has its features."""


@pytest.mark.parametrize("name", LAYERS)
def test_padded_prompts_single_tokens_and_rejected_drafts_match_uncached_attention(tmp_path, name):
    layer, is_paged = LAYERS[name]
    session = open_session(layer, tmp_path)
    assert ("block_indices" in session.input_ports) == is_paged
    assert not session.present_names
    tokens = np.random.default_rng(1).integers(VOCABULARY_SIZE, size=(3, CAPACITY))
    lengths = np.array([40, 1, 30], np.int32)
    session.allocate(3, CAPACITY)
    run_prompt(session, tokens[::-1], [CAPACITY] * 3)  # It leaves stale entries in the whole KV cache.
    run_prompt(session, tokens, lengths)
    while lengths.max() < CAPACITY:
        assert_logits_match(session, layer, [row[:length] for row, length in zip(tokens, lengths)])
        positions, lengths = lengths[:, None].astype(np.int64), lengths + 1
        next_tokens = session.advance(np.take_along_axis(tokens, positions, 1), positions, lengths)
        assert next_tokens.tolist() == session.logits().argmax(1).tolist()

    session.allocate(1, CAPACITY)
    run_prompt(session, tokens[:1], [27])
    for start, width, accepted_count in ((27, 8, 2), (29, 2, 2), (31, 35, 30), (61, 9, 9)):
        sequence = tokens[0, : start + width].copy()
        sequence[start + accepted_count :] = 0
        positions = np.arange(start, start + width)[None]
        next_tokens = session.verify_tokens(sequence[None, start:], positions, np.array([len(sequence)], np.int32))
        assert next_tokens.shape == (1, width)
        assert_logits_match(session, layer, [sequence[: position + 1] for position in positions[0]])


@pytest.mark.parametrize("name", ["plain", "softcap"])
def test_shallow_copy_of_session_has_its_own_kv_cache(tmp_path, name):
    layer, _ = LAYERS[name]
    first_session = open_session(layer, tmp_path)
    first_session.allocate(1, 8)
    run_prompt(first_session, np.array([[1, 2, 3]]), [3])
    second_session = copy.copy(first_session)
    second_session.allocate(1, 8)
    run_prompt(second_session, np.array([[7, 8, 9]]), [3])
    first_session.advance(np.array([[4]]), np.array([[3]]), np.array([4], np.int32))
    assert_logits_match(first_session, layer, [[1, 2, 3, 4]])
    assert_logits_match(second_session, layer, [[7, 8, 9]])


def test_step_past_capacity_raises(tmp_path):
    session = open_session(Layer(), tmp_path)
    session.allocate(1, 2)
    with pytest.raises(ValueError, match="position 2 is outside a KV cache of 2 tokens"):
        run_prompt(session, np.array([[1, 2, 3]]), [3])
