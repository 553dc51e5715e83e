"""gzip and deflate bodies."""

import zlib
from functools import lru_cache

from modelport.core.errors import Code, ServingError, clip

SMALL = 1 << 20  # bytes that take a few milliseconds, either way

_GZIP, _ZLIB = 16 + zlib.MAX_WBITS, zlib.MAX_WBITS


def decompress(body: bytes, encoding: bytes, limit: int, flag: str) -> bytes:
    """Inflate a body, never holding more than `limit` bytes. `flag` is what sets that."""
    name = encoding.strip().lower().decode("latin-1")
    if name in ("", "identity"):
        return body
    if name not in ("gzip", "x-gzip", "deflate"):
        raise ServingError(f"Content-Encoding is `{clip(name)}`; expected gzip or deflate")
    has_zlib_header = body[:1] and body[0] & 15 == 8 and int.from_bytes(body[:2]) % 31 == 0
    window = _GZIP if name != "deflate" else _ZLIB if has_zlib_header else -_ZLIB
    inflater = zlib.decompressobj(window)
    try:
        data = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise ServingError(f"the body is not valid {name} data: {error}") from None
    if len(data) > limit:
        message = f"the body inflates to more than {limit} bytes; see {flag}"
        raise ServingError(message, Code.TOO_LARGE)
    if not inflater.eof or inflater.unused_data:
        raise ServingError(f"the body is not one whole {name} stream")
    return data


def decompress_small(body: bytes, encoding: bytes, limit: int, flag: str) -> bytes | None:
    """Inflate a body, or return None if it is so large that other requests should not wait."""
    try:
        return decompress(body, encoding, min(limit, SMALL), flag)
    except ServingError as error:
        if error.code == Code.TOO_LARGE and limit > SMALL:
            return None
        raise


@lru_cache(maxsize=64)
def choose(accept_encoding: bytes) -> bytes | None:
    """The encoding that the client prefers among ours; None to send the body as it is."""
    weights = {}
    for item in accept_encoding.lower().split(b","):
        name, _, weight = item.replace(b" ", b"").partition(b";q=")
        try:
            weights[name] = float(weight or 1)
        except ValueError:
            continue
    best = max((b"gzip", b"deflate", b"identity"), key=lambda name: weights.get(name, 0))
    return best if best != b"identity" and weights.get(best, 0) > 0 else None


def compress(body: bytes, encoding: bytes) -> bytes:
    # Setting up a full-sized compressor costs more than a small body does.
    bits, memory = (11, 3) if len(body) < 2048 else (zlib.MAX_WBITS, zlib.DEF_MEM_LEVEL)
    deflater = zlib.compressobj(1, zlib.DEFLATED, bits + (16 if encoding == b"gzip" else 0), memory)
    return deflater.compress(body) + deflater.flush()
