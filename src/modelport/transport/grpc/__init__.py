"""gRPC calls on HTTP/2 streams. They carry bytes, and know no schema."""
