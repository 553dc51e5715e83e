"""HTTP/1.1: parse a connection's requests, and write their responses."""
