"""Triton's model repositories, and what each part of a `config.pbtxt` means."""
