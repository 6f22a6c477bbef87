"""The rewrite of a decoder's graph from ONNX Runtime's operators to those that OpenVINO runs fastest."""
