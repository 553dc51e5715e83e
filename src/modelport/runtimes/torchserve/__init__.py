"""Run the handler of a TorchServe archive."""
