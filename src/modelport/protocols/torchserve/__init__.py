"""TorchServe's inference API, over HTTP and gRPC. The rest is in `modelport.torchserve`."""
