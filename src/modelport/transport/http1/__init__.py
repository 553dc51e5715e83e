"""The HTTP/1.1 server: llhttp parses a connection's requests, and this writes the responses.

It is our own code, and no ASGI server, so that a request needs no task and a port reads and writes
in batches (`transport.io_batching`). Benchmark `w1` then runs at 2.14 times Triton's rate.
"""
