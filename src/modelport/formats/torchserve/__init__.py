"""TorchServe's model archives and workflow archives."""
