"""The cache on disk, and the archives and downloads that fill it."""
