"""HTTP/2, as far as a gRPC server needs it. docs/architecture.md says why it is our own."""
