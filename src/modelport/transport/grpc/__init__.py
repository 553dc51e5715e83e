"""gRPC calls on HTTP/2 streams. They carry bytes, and know no schema.

This is our own code because `grpc.aio` takes 420 µs of CPU time for a call, more than Triton's
whole request. This takes 22 µs (both with 64 connections and a constant response).
"""
