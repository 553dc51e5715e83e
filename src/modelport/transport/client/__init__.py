"""An HTTP/1.1 client with pooled connections, that answers by callbacks."""
