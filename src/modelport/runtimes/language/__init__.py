"""Models that answer OpenAI's requests: text generation and embeddings."""
