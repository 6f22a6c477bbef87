"""What `--request_rate` drives: the instances of an engine behind the dynamic batcher, and the response check."""
