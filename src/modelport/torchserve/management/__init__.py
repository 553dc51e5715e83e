"""TorchServe's management API, over HTTP and gRPC."""
