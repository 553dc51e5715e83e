"""The messages of the Open Inference Protocol (KServe v2), for HTTP and gRPC."""
