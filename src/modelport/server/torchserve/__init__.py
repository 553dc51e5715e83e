"""Assemble `modelport torchserve` and `modelport kserve`."""
