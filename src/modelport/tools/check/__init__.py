"""`modelport check`: find what would keep a model from being served."""
