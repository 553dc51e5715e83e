"""TorchServe's files: archives, workflows, config.properties and snapshots."""
