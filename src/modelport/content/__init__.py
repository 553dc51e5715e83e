"""Bodies by their media type. Python 3.9, with the standard library and numpy only."""
