"""Models at a URL: list what is there, and mirror it into the cache."""
