"""Host a Server in each replica of a Ray Serve deployment."""
