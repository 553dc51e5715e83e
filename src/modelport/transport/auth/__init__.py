"""API keys, AWS signatures, and the policy of who may call what."""
