"""Models and scheduling."""
