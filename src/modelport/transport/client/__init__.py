"""An HTTP/1.1 client with pooled connections, which delivers responses by callbacks.

It is ours because aiohttp's client alone takes twice the time of the whole gateway.
"""
