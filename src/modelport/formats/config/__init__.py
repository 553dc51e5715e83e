"""Triton's `ModelConfig` message, in which a model of any format is described."""
