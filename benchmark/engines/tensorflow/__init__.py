"""TensorFlow, as a graph and compiled by XLA."""
