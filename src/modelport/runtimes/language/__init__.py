"""Models for OpenAI's API: text generation and embeddings."""
