"""Checks that the tests of exported models share."""

from collections import Counter


def assert_all_ok(frame):
    """Assert that every row has status "ok". A failure shows the reasons of the other rows."""
    assert frame[frame.status != "ok"].reason.tolist() == []


def load_graph(artifact_path):
    """Load the graph of an ONNX file without its external weights."""
    import onnx

    return onnx.load(artifact_path, load_external_data=False).graph


def count_operators(artifact_path):
    return Counter(node.op_type for node in load_graph(artifact_path).node)
