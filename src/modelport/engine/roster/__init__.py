"""Models as TorchServe manages them: registered by name and version, each with its own workers."""
