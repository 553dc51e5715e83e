"""The web page at /ui. Its routes are private to it; it calls models on the public ones."""
