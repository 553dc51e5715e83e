"""Metrics under TorchServe's names: the server's, the host's and those of handlers."""
