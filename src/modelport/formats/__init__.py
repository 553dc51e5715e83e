"""Recognise model artifacts and describe them as a `ModelSpec`."""
