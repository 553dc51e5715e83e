"""The HTTP and gRPC servers and the HTTP client, beneath every dialect."""
