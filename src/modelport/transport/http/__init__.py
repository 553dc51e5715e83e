"""Routing, OpenAPI and the ASGI adapter: what works on any `Exchange`."""
