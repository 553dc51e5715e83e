"""`modelport check`."""
