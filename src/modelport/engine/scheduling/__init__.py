"""How a request waits, is batched and runs. Nothing here starts a process."""
