# cython: language_level=3, auto_pickle=False, binding=False
"""Read the usual request head in one pass over its bytes (benchmark `w1`).

This takes only heads that llhttp takes too, and gives up on all others, which llhttp then reads.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.string cimport memcmp

cdef enum:
    MAX_NAME = 64
    MAX_DIGITS = 15
    NAME_SLOTS = 512

# These change how a request or its connection is read.
cdef frozenset SPECIAL = frozenset(b"expect proxy-connection transfer-encoding upgrade".split())
cdef bytes CONTENT_LENGTH = b"content-length", CONNECTION = b"connection"

cdef bint[256] IN_NAME, IN_TARGET, IN_VALUE
for byte in range(256):
    IN_NAME[byte] = bytes([byte]).isalnum() or byte in b"!#$%&'*+-.^_`|~"
    IN_TARGET[byte] = 0x20 < byte < 0x7F
    IN_VALUE[byte] = byte >= 0x20 and byte != 0x7F

# Header names that were seen lately, by a hash: each as it was sent, and in lower case.
cdef list names_seen = [(b"", b"")] * NAME_SLOTS


def read(bytes data not None, Py_ssize_t max_size):
    """As `read` in `plain_head.py`, whose place this module takes."""
    # A `bytes` object ends with a zero byte, which is in none of the tables and stops every loop.
    cdef const char* text = PyBytes_AS_STRING(data)
    cdef Py_ssize_t at, start, size = PyBytes_GET_SIZE(data), length = 0
    cdef unsigned int name_hash
    cdef dict headers = {}
    cdef list names = []
    cdef bytes name, key, value

    if size > 6 and memcmp(text, b"POST /", 6) == 0:
        method, start = b"POST", 5
    elif size > 5 and memcmp(text, b"GET /", 5) == 0:
        method, start = b"GET", 4
    else:
        return None
    at = skip(text, start, IN_TARGET)
    if size - at < 11 or memcmp(text + at, b" HTTP/1.1\r\n", 11) != 0:
        return None
    target, at = text[start:at], at + 11

    while not is_line_end(text + at):
        start, name_hash = at, 0
        while IN_NAME[<unsigned char>text[at]]:
            name_hash = name_hash * 31 + <unsigned char>text[at]
            at += 1
        if not 0 < at - start <= MAX_NAME or text[at] != c":" or text[at + 1] != c" ":
            return None
        name, key = name_and_key(text + start, at - start, name_hash % NAME_SLOTS)

        start = at + 2
        at = skip(text, start, IN_VALUE)
        if key is None or at > max_size or not is_line_end(text + at):
            return None
        if text[start] == c" " or text[at - 1] == c" ":  # as is so for an empty value too
            return None
        headers[key] = value = text[start:at]
        names.append(name)
        if key is CONTENT_LENGTH:
            length = whole_number(text + start, at - start)
        elif key is CONNECTION and value.lower() != b"keep-alive":
            return None
        at += 2

    if at + 2 > max_size or length < 0 or len(headers) < len(names):
        return None
    return method, target, headers, names, at + 2, length


cdef inline Py_ssize_t skip(const char* text, Py_ssize_t at, const bint* table) noexcept:
    while table[<unsigned char>text[at]]:
        at += 1
    return at


cdef inline bint is_line_end(const char* text) noexcept:
    return text[0] == c"\r" and text[1] == c"\n"


cdef tuple name_and_key(const char* text, Py_ssize_t size, Py_ssize_t slot):
    """Return a header's name, and that in lower case, or None if llhttp must read the header."""
    cdef tuple seen = names_seen[slot]
    cdef bytes name = seen[0]
    if len(name) == size and memcmp(PyBytes_AS_STRING(name), text, size) == 0:
        return seen
    name = text[:size]
    key = name.lower()
    if key in SPECIAL:
        key = None
    elif key == CONTENT_LENGTH:
        key = CONTENT_LENGTH  # the very object, so that `read` can compare by identity
    elif key == CONNECTION:
        key = CONNECTION
    names_seen[slot] = seen = name, key
    return seen


cdef long long whole_number(const char* text, Py_ssize_t size) noexcept:
    """Return the number, or -1 unless the text is only a few digits."""
    cdef long long number = 0
    for at in range(size):
        if at >= MAX_DIGITS or not c"0" <= text[at] <= c"9":
            return -1
        number = number * 10 + (text[at] - c"0")
    return number
