"""Close a connection whose caller was refused, and may still be sending."""

import asyncio

_LINGER = 2.0  # seconds for the caller to stop sending and read why


def linger(transport: asyncio.Transport) -> None:
    """Closing with unread data would reset the connection, and the caller would lose the reason."""
    if transport.can_write_eof() and not transport.is_closing():
        transport.write_eof()
    asyncio.get_running_loop().call_later(_LINGER, transport.close)
