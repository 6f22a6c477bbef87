"""Measure generation beside onnxruntime-genai and llama.cpp: plain decoding, speculation and peak memory."""
