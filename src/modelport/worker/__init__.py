"""The process that runs one instance of a model."""
