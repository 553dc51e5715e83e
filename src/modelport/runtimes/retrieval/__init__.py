"""Embedding models and rerankers, on onnxruntime or on sentence-transformers."""
