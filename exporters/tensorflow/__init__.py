"""Translation of a PyTorch model to native TensorFlow operators."""
