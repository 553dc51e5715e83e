"""Which models are loaded: by a call, by polling or on demand."""
