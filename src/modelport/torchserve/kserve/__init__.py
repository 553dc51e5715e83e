"""The v2 protocol of KServe's own server, which differs from Triton's."""
