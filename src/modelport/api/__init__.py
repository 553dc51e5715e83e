"""The public Python API: `Server`, its ASGI app, and Ray Serve."""
