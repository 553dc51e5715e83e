"""TorchServe's inference, management and metrics APIs, over HTTP and gRPC."""
