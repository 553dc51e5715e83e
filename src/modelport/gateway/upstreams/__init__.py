"""The servers behind the gateway: how each is called, and which is called next."""
