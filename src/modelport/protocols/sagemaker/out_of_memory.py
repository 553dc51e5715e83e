"""Tell the platform when a model of a multi-model endpoint is out of memory."""

from modelport.core.errors import ServingError, is_out_of_memory
from modelport.transport.relay import ExchangeWrapper


def is_full(name: str, message: str) -> bool:
    """Whether the message of a failed load tells of a lack of memory."""
    return is_out_of_memory(message.replace(f"`{name}`", ""))


class MemoryWatch(ExchangeWrapper):
    """An exchange whose response is a 507 if the model ran out of memory.

    The platform then unloads another model, and sends the request again.
    """

    def send_error(self, error: ServingError) -> None:
        super().send_error(
            ServingError(error.message, error.code, 507) if error.out_of_memory else error
        )
