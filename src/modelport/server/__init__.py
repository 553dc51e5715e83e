"""Put a server process together from settings: ports, routes, signals and draining."""
