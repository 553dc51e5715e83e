"""Turn flags and environment into settings; one module per command."""
