"""What the engine and the gateway tell others of their work: traces, and log lines in JSON."""
