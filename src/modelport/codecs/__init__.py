"""Wire encodings. No I/O."""
