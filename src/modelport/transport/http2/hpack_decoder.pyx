# cython: language_level=3, auto_pickle=False, binding=False
"""Decode header blocks (RFC 7541), in a third of the jh2 library's time (benchmark `w2`)."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint32_t, uint64_t

cdef enum:
    MAX_TABLE = 4096  # the protocol's default, which we keep
    FIELD_OVERHEAD = 32
    MAX_SHIFT = 21  # no size or index that we take has more bits than this, and seven
    MAX_BITS = 30
    END_OF_STRING = 256

cdef list STATIC_TABLE = [
    tuple(field.partition(b"=")[::2])
    for field in b"""
        :authority :method=GET :method=POST :path=/ :path=/index.html :scheme=http :scheme=https
        :status=200 :status=204 :status=206 :status=304 :status=400 :status=404 :status=500
        accept-charset accept-encoding accept-language accept-ranges accept
        access-control-allow-origin age allow authorization cache-control content-disposition
        content-encoding content-language content-length content-location content-range content-type
        cookie date etag expect expires from host if-match if-modified-since if-none-match if-range
        if-unmodified-since last-modified link location max-forwards proxy-authenticate
        proxy-authorization range referer refresh retry-after server set-cookie
        strict-transport-security transfer-encoding user-agent vary via www-authenticate
    """.split()
]
STATIC_TABLE[15] = b"accept-encoding", b"gzip, deflate"

# The Huffman code is canonical, so the length of each symbol's code defines it.
CODE_LENGTHS = [
    13, 23, 28, 28, 28, 28, 28, 28, 28, 24, 30, 28, 28, 30, 28, 28, 28, 28, 28, 28, 28, 28, 30,
    28, 28, 28, 28, 28, 28, 28, 28, 28, 6, 10, 10, 12, 13, 6, 8, 11, 10, 10, 8, 11, 8, 6, 6, 6,
    5, 5, 5, 6, 6, 6, 6, 6, 6, 6, 7, 8, 15, 6, 12, 10, 13, 6, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7,
    7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 8, 7, 8, 13, 19, 13, 14, 6, 15, 5, 6, 5, 6, 5, 6, 6, 6, 5,
    7, 7, 6, 6, 6, 5, 6, 7, 6, 5, 5, 6, 7, 7, 7, 7, 7, 15, 11, 14, 13, 28, 20, 22, 20, 20, 22,
    22, 22, 23, 22, 23, 23, 23, 23, 23, 24, 23, 24, 24, 22, 23, 24, 23, 23, 23, 23, 21, 22, 23,
    22, 23, 23, 24, 22, 21, 20, 22, 22, 23, 23, 21, 23, 22, 22, 24, 21, 22, 23, 23, 21, 21, 22,
    21, 23, 22, 23, 23, 20, 22, 22, 22, 23, 22, 22, 23, 26, 26, 20, 19, 22, 23, 22, 25, 26, 26,
    26, 27, 27, 26, 24, 25, 19, 21, 26, 27, 27, 26, 27, 24, 21, 21, 26, 26, 28, 27, 27, 27, 20,
    24, 20, 21, 22, 21, 21, 23, 22, 22, 25, 25, 24, 24, 26, 23, 26, 27, 26, 26, 27, 27, 27, 27,
    27, 28, 27, 27, 27, 27, 27, 26, 30,
]
cdef int[END_OF_STRING + 1] SYMBOLS = sorted(range(len(CODE_LENGTHS)), key=CODE_LENGTHS.__getitem__)
# By length: the first code that is too high to have it, and what turns a code into its place above.
cdef int[MAX_BITS + 1] CODE_ENDS, CODE_OFFSETS
cdef int[256] SHORTEST  # by the next eight bits, the least length that their code can have
code = place = 0
for length in range(<object>MAX_BITS + 1):
    count = CODE_LENGTHS.count(length)
    CODE_ENDS[length], CODE_OFFSETS[length] = code + count, place - code
    code, place = (code + count) << 1, place + count
for byte in range(256):
    while SHORTEST[byte] <= 8 and byte >> (8 - SHORTEST[byte]) >= CODE_ENDS[SHORTEST[byte]]:
        SHORTEST[byte] += 1


@cython.final
cdef class Decoder:
    """The decoder of one connection, which has its dynamic table."""

    cdef list table  # the newest field first
    cdef Py_ssize_t table_size, max_table_size, max_size
    cdef const unsigned char* at
    cdef const unsigned char* end

    def __init__(self, Py_ssize_t max_size):
        self.table, self.max_table_size, self.max_size = [], MAX_TABLE, max_size

    def decode(self, bytes block not None):
        """As in `hpack_decoder.py`, whose place this module takes."""
        cdef list fields = []
        cdef tuple field
        cdef Py_ssize_t index, size = 0
        cdef unsigned char first
        self.at = <const unsigned char*>PyBytes_AS_STRING(block)
        self.end = self.at + len(block)
        while self.at < self.end:
            first = self.at[0]
            if first & 0x80:
                field = self.field_at(self.integer(0x7F))
            elif first & 0xE0 == 0x20:
                self.max_table_size = self.integer(0x1F)
                if fields or self.max_table_size > MAX_TABLE:
                    raise ValueError("it changes the size of the table after a field, or too far")
                self.evict()
                continue
            else:
                index = self.integer(0x3F if first & 0x40 else 0x0F)
                name = self.field_at(index)[0] if index else self.string()
                field = name, self.string()
                if first & 0x40:
                    self.table.insert(0, field)
                    self.table_size += size_of(field)
                    self.evict()
            size += size_of(field)
            if size > self.max_size:
                return None
            fields.append(field)
        return fields

    cdef tuple field_at(self, Py_ssize_t index):
        if not 0 < index <= len(STATIC_TABLE) + len(self.table):
            raise ValueError("it has a wrong index")
        index -= len(STATIC_TABLE) + 1
        return STATIC_TABLE[index] if index < 0 else self.table[index]

    cdef int evict(self) except -1:
        while self.table_size > self.max_table_size:
            self.table_size -= size_of(self.table.pop())
        return 0

    cdef Py_ssize_t integer(self, unsigned char mask) except -1:
        """Read the integer that begins in the `mask` of the next byte."""
        if self.at >= self.end:
            raise ValueError("it is cut short")
        cdef Py_ssize_t value = self.at[0] & mask, shift = 0
        cdef bint has_more = value == mask
        self.at += 1
        while has_more:
            if self.at >= self.end or shift > MAX_SHIFT:
                raise ValueError("it has a number that is cut short or too large")
            value += <Py_ssize_t>(self.at[0] & 0x7F) << shift
            has_more, shift = self.at[0] >= 0x80, shift + 7
            self.at += 1
        return value

    cdef bytes string(self):
        cdef bint is_huffman = self.at < self.end and self.at[0] & 0x80
        cdef Py_ssize_t size = self.integer(0x7F)
        cdef const unsigned char* start = self.at
        if size > self.end - start:
            raise ValueError("it is cut short")
        self.at += size
        return from_huffman(start, self.at) if is_huffman else start[:size]


cdef inline Py_ssize_t size_of(tuple field) except -1:
    return len(<bytes>field[0]) + len(<bytes>field[1]) + FIELD_OVERHEAD


cdef bytes from_huffman(const unsigned char* at, const unsigned char* end):
    cdef bytes room = PyBytes_FromStringAndSize(NULL, (end - at) * 8 // 5 + 1)  # of 5 bits or more
    cdef char* out = PyBytes_AS_STRING(room)
    cdef uint64_t bits = 0  # `count` of them, from the highest down
    cdef int count = 0, length, symbol
    cdef Py_ssize_t size = 0
    cdef uint32_t window
    while True:
        while count <= 56 and at < end:
            bits |= <uint64_t>at[0] << (56 - count)
            at, count = at + 1, count + 8
        window = bits >> 32
        length = SHORTEST[window >> 24]
        while <int>(window >> (32 - length)) >= CODE_ENDS[length]:  # no code is past the last end
            length += 1
        symbol = SYMBOLS[<int>(window >> (32 - length)) + CODE_OFFSETS[length]]
        if length > count or symbol == END_OF_STRING:
            break
        out[size] = <char>symbol
        size, bits, count = size + 1, bits << length, count - length
    if count > 7 or window >> 24 != 0xFF00 >> count & 0xFF:  # the padding is up to seven ones
        raise ValueError("it has a wrong Huffman code")
    return out[:size]
