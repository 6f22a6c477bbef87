"""PyTorch eager, TorchScript and torch.compile."""
