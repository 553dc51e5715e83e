"""TorchScript and `torch.export` models."""
