"""The web page at /ui. Its routes are private to it; it asks models on the public ones."""
