# cython: language_level=3, auto_pickle=False, binding=False, cdivision=True
"""Read the usual v2 request, whose inputs are numbers: as JSON arrays, or as binary data.

The numbers go straight into their tensor's buffer (benchmarks `w1`, `w3-json` and `w4`). This gives
up on any other request, and on any fault, which the general reader then names.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.unicode cimport PyUnicode_DecodeASCII
from libc.float cimport DBL_EPSILON, LDBL_EPSILON
from libc.math cimport isinf, powl
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy

cdef extern from *:
    int trailing_zeros "__builtin_ctzll" (unsigned long long) nogil

cdef enum:
    MAX_RANK = 32
    LARGE = 32 << 10
    MAX_LITERAL = 40  # characters of a number
    MAX_POWER = 70  # of ten, either way; Python converts a number that needs a higher one

# Each datatype's name, numpy's kind for it, and its size. One of no kind must come as binary.
cdef dict DATATYPES = {
    name.encode(): (name, ord(kind), size)
    for name, kind, size in [
        *[(f"INT{8 * size}", "i", size) for size in (1, 2, 4, 8)],
        *[(f"UINT{8 * size}", "u", size) for size in (1, 2, 4, 8)],
        ("FP32", "f", 4), ("FP64", "f", 8), ("FP16", " ", 2), ("BF16", " ", 2), ("BOOL", " ", 1),
    ]
}

cdef long double[2 * MAX_POWER + 1] FINE_POWERS
cdef double[2 * MAX_POWER + 1] POWERS
cdef uint64_t[9] WHOLE_POWERS = [10**power for power in range(<object>9)]
for power in range(2 * MAX_POWER + 1):
    FINE_POWERS[power] = powl(10, power - MAX_POWER)
    POWERS[power] = <double>FINE_POWERS[power]

cdef struct Number:  # its value is `digits` times ten to the `exponent`
    uint64_t digits
    int exponent
    bint is_negative
    bint is_integer  # as it was written, and with none of its digits left out


class UnusualError(Exception):
    """The reason to leave a request to the general reader."""


def read(body, Py_ssize_t json_size, Py_ssize_t max_depth, int64_t max_elements):
    """As `read` in `plain_request.py`, whose place this module takes."""
    cdef Py_buffer view
    cdef Reader reader = Reader.__new__(Reader)
    PyObject_GetBuffer(body, &view, PyBUF_SIMPLE)
    try:
        if json_size > view.len:
            return None
        reader.at = <const char*>view.buf
        reader.end = reader.at + (view.len if json_size < 0 else json_size)
        reader.binary = None if json_size < 0 else memoryview(body)[json_size:]
        reader.max_depth, reader.max_elements = max_depth, max_elements
        return reader.request()
    except UnusualError:
        return None
    finally:
        PyBuffer_Release(&view)


@cython.final
@cython.no_gc
cdef class Reader:
    """A position in a request's JSON. Each method reads what it is named for, or raises."""

    cdef const char* at
    cdef const char* end
    cdef const char* word  # the last string that was read, without its quotes
    cdef Py_ssize_t word_size, max_depth
    cdef Py_ssize_t slow_numbers  # how many more may take Python's own conversion
    cdef int64_t max_elements
    cdef object binary  # what no input has taken yet

    cdef tuple request(self):
        cdef list inputs = None, others = []
        cdef const char* start
        self.expect(c"{")
        while True:
            self.key()
            if self.word_is(b"inputs", 6):
                require(inputs is None)
                self.expect(c"[")
                inputs = [self.tensor()]
                while self.take(c","):
                    inputs.append(self.tensor())
                self.expect(c"]")
            else:
                start = self.word - 1
                self.skip_value()
                others.append(start[: self.at - start])
            if not self.take(c","):
                break
        self.expect(c"}")
        self.peek()
        require(self.at == self.end and inputs is not None and not self.binary)
        return inputs, b"{" + b",".join(others) + b"}" if others else b""

    cdef tuple tensor(self):
        cdef tuple datatype = None, shape = None
        cdef const char* array = NULL  # where the data starts
        cdef const char* array_end = NULL  # set only if it comes before its datatype or shape
        cdef const char* after
        cdef int64_t count = 0, binary_size = -1
        name = data = None
        require(self.max_depth > 3)
        self.expect(c"{")
        while True:
            self.key()
            if self.word_is(b"name", 4) and name is None:
                self.string()
                name = PyUnicode_DecodeASCII(self.word, self.word_size, NULL)
            elif self.word_is(b"datatype", 8) and datatype is None:
                self.string()
                datatype = DATATYPES.get(self.word[: self.word_size])
                require(datatype is not None)
            elif self.word_is(b"shape", 5) and shape is None:
                shape = self.shape(&count)
            elif self.word_is(b"data", 4) and array == NULL:
                array = self.at
                if datatype is None or shape is None:
                    self.skip_value()
                    array_end = self.at
                else:
                    data = self.numbers(datatype[1], datatype[2], count)
            else:
                require(self.word_is(b"parameters", 10) and binary_size < 0)
                binary_size = self.binary_size()
            if not self.take(c","):
                break
        self.expect(c"}")
        require(name is not None and datatype is not None and shape is not None)
        require((array == NULL) != (binary_size < 0))
        if array == NULL:
            require(self.binary is not None and binary_size <= len(self.binary))
            require(binary_size == count * <object>datatype[2])
            data, self.binary = self.binary[:binary_size], self.binary[binary_size:]
        elif data is None:
            after, self.at = self.at, array
            data = self.numbers(datatype[1], datatype[2], count)
            self.peek()
            require(self.at == array_end)
            self.at = after
        return name, datatype[0], shape, data

    cdef tuple shape(self, int64_t* count):
        cdef list sizes = []
        cdef int64_t size
        count[0] = 1
        self.expect(c"[")
        while True:
            size = self.size()
            require(0 < size <= self.max_elements // count[0] and len(sizes) < MAX_RANK)
            count[0] *= size
            sizes.append(size)
            if not self.take(c","):
                break
        self.expect(c"]")
        return tuple(sizes)

    cdef int64_t binary_size(self) except -1:
        self.expect(c"{")
        self.key()
        require(self.word_is(b"binary_data_size", 16))
        cdef int64_t size = self.size()
        self.expect(c"}")
        return size

    cdef int64_t size(self) except -1:
        cdef Number number
        self.peek()
        self.number(&number)
        require(number.is_integer and not number.is_negative and number.digits >> 62 == 0)
        return <int64_t>number.digits

    cdef object numbers(self, char kind, Py_ssize_t width, int64_t count):
        """Read an array of `count` numbers, flat or nested, into little-endian data."""
        require(kind != c" " and count <= (self.end - self.at) // 2)
        cdef bytes data = PyBytes_FromStringAndSize(NULL, count * width)
        cdef char* out = PyBytes_AS_STRING(data)
        cdef Py_ssize_t index, depth = 1
        self.slow_numbers = 256 + count // 16
        self.expect(c"[")
        for index in range(count):
            if index:
                self.expect(c",")
            while self.take(c"["):
                depth += 1
            require(0 < depth <= self.max_depth - 3)
            if kind == c"f":
                self.real(out + index * width, width)
            else:
                self.integer(out + index * width, width, kind == c"i")
            while depth and self.take(c"]"):
                depth -= 1
            require((depth == 0) == (index == count - 1))
        return data if len(data) < LARGE else memoryview(data)  # which the codec pool copies less

    cdef inline int integer(self, char* out, Py_ssize_t width, bint is_signed) except -1:
        cdef Number number
        self.number(&number)
        cdef uint64_t largest = <uint64_t>-1 >> (64 - 8 * width + is_signed)
        if number.is_negative:
            largest = largest + 1 if is_signed else 0
        require(number.is_integer and number.digits <= largest)
        if number.is_negative:
            number.digits = -number.digits
        memcpy(out, &number.digits, width)
        return 0

    cdef inline int real(self, char* out, Py_ssize_t width) except -1:
        """Store what `float` makes of a number, rounded to a float32 if `width` is 4.

        A quick estimate is within a few roundings of the number. Where both ends of that range
        round to the same result, so does the number. For any other, Python converts the text.
        """
        cdef Number number
        cdef const char* start = self.at
        cdef double value, other, rough
        cdef long double fine
        cdef float single
        self.number(&number)
        if not -MAX_POWER <= number.exponent <= MAX_POWER:
            value, other = 0, 1
        elif width == 4:
            rough = number.digits * POWERS[MAX_POWER + number.exponent]
            value = <float>(rough * (1 - 16 * DBL_EPSILON))
            other = <float>(rough * (1 + 16 * DBL_EPSILON))
        else:
            fine = number.digits * FINE_POWERS[MAX_POWER + number.exponent]
            value = <double>(fine * (1 - 16 * LDBL_EPSILON))
            other = <double>(fine * (1 + 16 * LDBL_EPSILON))
        if value != other:
            self.slow_numbers -= 1
            require(self.slow_numbers >= 0)
            value = float(start[: self.at - start])
        else:  # `-0` is an integer, and so has no sign
            value *= 1 - 2 * (number.is_negative & (number.digits != 0 or not number.is_integer))
        if width == 4:
            value = single = <float>value
            memcpy(out, &single, 4)
        else:
            memcpy(out, &value, 8)
        return require(not isinf(value))

    cdef inline int number(self, Number* number) except -1:
        cdef const char* start = self.at
        cdef const char* at = start
        cdef const char* first
        cdef int left_out = 0, exponent = 0, sign = 1
        number.digits, number.exponent, number.is_integer = 0, 0, True
        number.is_negative = at < self.end and at[0] == c"-"
        first = at = at + number.is_negative
        at = add_digits(at, self.end, &number.digits, &left_out)
        require(at > first and (first[0] != c"0" or at == first + 1))
        number.exponent, number.is_integer = left_out, not left_out
        if at < self.end and at[0] == c".":
            first = at = at + 1
            if self.end - at >= 16 and number.digits < 1000:
                at = add_up_to_eight(add_up_to_eight(at, &number.digits), &number.digits)
            left_out = 0
            at = add_digits(at, self.end, &number.digits, &left_out)
            require(first < at <= start + MAX_LITERAL)
            number.exponent -= <int>(at - first) - left_out
            number.is_integer = False
        if at < self.end and at[0] | 0x20 == c"e":
            at += 1
            if at < self.end and (at[0] == c"-" or at[0] == c"+"):
                sign, at = -1 if at[0] == c"-" else 1, at + 1
            first = at
            while at < self.end and at - first < 4 and c"0" <= at[0] <= c"9":
                exponent, at = exponent * 10 + (at[0] - c"0"), at + 1
            require(0 < at - first < 4)
            number.exponent += sign * exponent
            number.is_integer = False
        self.at = at
        return require(at - start <= MAX_LITERAL)

    cdef int key(self) except -1:
        self.string()
        return self.expect(c":")

    cdef int string(self) except -1:
        """Read a string of ASCII text with no escapes, which becomes the `word`."""
        self.expect(c'"')
        self.word = self.at
        while self.at < self.end and self.at[0] != c'"':
            require(0x20 <= <unsigned char>self.at[0] < 0x7F and self.at[0] != c"\\")
            self.at += 1
        require(self.at < self.end)
        self.word_size, self.at = self.at - self.word, self.at + 1
        return 0

    cdef inline bint word_is(self, const char* text, Py_ssize_t size) noexcept:
        return self.word_size == size and memcmp(self.word, text, size) == 0

    cdef int skip_value(self) except -1:
        """Go to the comma or bracket that follows a value, without checking the value."""
        cdef Py_ssize_t depth = 0
        cdef bint is_quoted = False
        cdef char byte
        while True:
            require(self.at < self.end)
            byte = self.at[0]
            if byte == c'"':
                is_quoted = not is_quoted
            elif is_quoted:
                self.at += byte == c"\\" and self.at + 1 < self.end
            elif byte in b"[{":
                depth += 1
            elif byte in b"]}," and not depth:
                return 0
            elif byte in b"]}":
                depth -= 1
            self.at += 1

    cdef inline char peek(self) noexcept:
        """Skip white space, and return the next byte, or 0 at the end."""
        while self.at < self.end:
            if self.at[0] > c" " or self.at[0] not in b" \n\r\t":
                return self.at[0]
            self.at += 1
        return 0

    cdef inline bint take(self, char byte) noexcept:
        if self.peek() != byte:
            return False
        self.at += 1
        return True

    cdef inline int expect(self, char byte) except -1:
        return require(self.take(byte))


cdef inline int require(bint condition) except -1:
    if not condition:
        raise UnusualError
    return 0


cdef inline const char* add_digits(
    const char* at, const char* end, uint64_t* total, int* left_out
) noexcept:
    """Append a run of digits to `total`, count those past its 19, and return the run's end."""
    cdef uint64_t value = total[0]
    while at < end and c"0" <= at[0] <= c"9" and left_out[0] <= MAX_LITERAL:
        if value < 1_000_000_000_000_000_000ULL:
            value = value * 10 + (at[0] - c"0")
        else:
            left_out[0] += 1
        at += 1
    total[0] = value
    return at


cdef inline const char* add_up_to_eight(const char* at, uint64_t* total) noexcept:
    """As `add_digits`, for the digits that eight bytes begin with, and with no branch."""
    cdef uint64_t eight, others
    memcpy(&eight, at, 8)
    eight ^= 0x3030303030303030ULL
    others = (eight | eight + 0x0606060606060606ULL) & 0xF0F0F0F0F0F0F0F0ULL  # bytes above 9
    cdef int count = (trailing_zeros(others >> 4 | 1ULL << 63) + 1) >> 3
    eight = eight << (32 - 4 * count) << (32 - 4 * count)  # which puts zeros in front
    # Join neighbours: digits into pairs, those into fours, and those into one number.
    eight = (eight * 10 + (eight >> 8)) & 0x00FF00FF00FF00FFULL
    eight = (eight * 100 + (eight >> 16)) & 0x0000FFFF0000FFFFULL
    total[0] = total[0] * WHOLE_POWERS[count] + ((eight * 10000 + (eight >> 32)) & 0xFFFFFFFFULL)
    return at + count
