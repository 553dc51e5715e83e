"""Assemble a running server from settings."""
