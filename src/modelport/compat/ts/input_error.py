"""The exception by which a built-in handler rejects a request."""


class InputError(ValueError):
    """A bad request to a built-in handler. The message is our own, so the client gets it."""
