"""The handlers to subclass, and those that an archive may name."""
