"""The exception by which a built-in handler refuses a request."""


class InputError(ValueError):
    """Its message is our own sentence, so the client gets it."""
