"""KServe v1, and the v2 of KServe's own server, which differs from Triton's."""
