"""A model behind a Triton server."""
