"""Read a request's tensors or body into a table."""
