"""The channel between two of our processes. Python 3.9, the standard library and numpy only."""
