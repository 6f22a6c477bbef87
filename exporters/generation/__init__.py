"""Generation with a KV cache, as two functions: the optional encoder, and one decoder step."""
