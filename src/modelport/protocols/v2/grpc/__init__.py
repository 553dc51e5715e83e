"""The v2 protocol over gRPC, with the standard health and reflection services."""
