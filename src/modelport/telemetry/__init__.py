"""Logs, statistics, metrics and traces of the engine and the gateway."""
