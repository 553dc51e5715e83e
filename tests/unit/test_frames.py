"""Frames, packing and shared memory, with no process on the other end."""

import gc

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from modelport.core.errors import Code, ServingError
from modelport.core.messages import Request, Response
from modelport.core.tensor import Tensor, to_array
from modelport.ipc import packing
from modelport.ipc.frames import Framer, Tag
from modelport.ipc.shared_memory import (
    LARGE,
    NO_SEGMENT,
    SEGMENT,
    MainMemory,
    SharedMemory,
    block_of,
)

exact = settings(max_examples=100, derandomize=True, database=None, deadline=None)


class Channel:
    """Both ends of a channel. Without a segment, the child's buffers follow their headers."""

    def __init__(self, has_segment=True):
        self.memory = MainMemory()
        self.segment = self.memory.new_segment()
        own = SharedMemory(self.memory.file, self.segment.index if has_segment else NO_SEGMENT)
        self.main, self.child = Framer(self.memory), Framer(own)

    def down(self, *buffers):
        return self.child.feed(self.main.encode(Tag.BATCH, None, list(buffers)))[0][2]

    def up(self, *buffers):
        return self.main.feed(self.child.encode(Tag.DONE, None, list(buffers)))[0][2]


def offset(view):
    return block_of(view).offset


@exact
@given(
    st.booleans(),
    st.lists(
        st.tuples(
            st.booleans(),
            st.lists(st.integers(0, 9000), max_size=2),
            st.integers(0, 5000),
            st.booleans(),
        ),
        max_size=30,
    ),
)
def test_a_buffer_stays_whole_for_as_long_as_its_reader_keeps_it(has_segment, steps):
    """At each step one side sends a frame, and the other reads some of what is on its way."""
    channel = Channel(has_segment)
    ends, wires, sent, kept = [channel.main, channel.child], [b"", b""], [], {}

    def read(side, size):
        for _, (number, keeps), buffers in ends[not side].feed(wires[side][:size]):
            assert buffers == sent[number]
            kept[number] = buffers if keeps else sent[number]
        wires[side] = wires[side][size:]

    for number, (side, sizes, size, keeps) in enumerate(steps):
        sent.append([bytes([number * 2 + i]) * each for i, each in enumerate(sizes)])
        wires[side] += ends[side].encode(Tag.PART, (number, keeps), sent[number])
        read(side, size)
    for side in (0, 1):
        read(side, len(wires[side]))
    assert kept == dict(enumerate(sent))


def test_steady_traffic_stays_on_the_first_pages():
    channel, offsets = Channel(), set()
    for _ in range(50):
        offsets.add(offset(channel.down(bytes(LARGE))[0]))
        channel.up()
    assert offsets == {0}


def test_a_block_is_lent_in_place_and_an_array_of_it_keeps_the_loan():
    channel = Channel()
    body = channel.memory.allocate(LARGE + 100)
    body[100:] = np.arange(LARGE // 4, dtype=np.int32).tobytes()
    (lent,) = channel.down(body[100:])
    assert (offset(lent), offset(lent) % 64) == (offset(body) + 100, 0)
    tail = to_array(Tensor("x", "INT32", (2, LARGE // 8), lent))[1].T[-3:]
    del body, lent
    gc.collect()
    channel.up()
    channel.down(bytes(2 * LARGE))
    assert tail.tolist() == list(range(LARGE // 4))[-3:]


def test_a_child_never_lends_back_what_it_has_borrowed():
    channel = Channel()
    (echoed,) = channel.up(*channel.down(b"a" * LARGE))
    channel.main.close()  # as when the child has died
    channel.memory.allocate(LARGE)[:] = bytes(LARGE)
    assert echoed == b"a" * LARGE


def test_a_dead_childs_segment_is_used_again_only_after_its_last_block():
    channel = Channel()
    channel.segment.write_mark(7)
    index, (output,) = channel.segment.index, channel.up(b"a" * LARGE)
    channel.segment = None
    other = channel.memory.new_segment()
    assert other.index != index
    assert output == b"a" * LARGE
    del output
    again = channel.memory.new_segment()
    assert (again.index, again.read_mark()) == (index, 0)


def test_a_buffer_follows_its_header_when_the_memory_is_full():
    channel = Channel()
    taken = channel.memory.allocate(SEGMENT - LARGE)
    (arrived,) = channel.down(b"a" * LARGE)
    assert (len(taken), block_of(arrived), arrived) == (SEGMENT - LARGE, None, b"a" * LARGE)


def test_only_inputs_that_are_given_may_be_written_to():
    channel = Channel()
    for owns, gives in ((False, False), (False, True), (True, False), (True, True)):
        request = Request([Tensor("x", "UINT8", (LARGE,), channel.memory.allocate(LARGE))])
        request.owns_inputs, buffers = owns, []
        packing.pack_requests([request], buffers, gives)
        assert channel.down(*buffers)[0].readonly != (owns and gives)


def fields(tensors):
    return tensors and [(t.name, t.datatype, t.shape, bytes(t.data)) for t in tensors]


TENSORS = st.lists(
    st.builds(
        lambda name, shape, size, byte: Tensor(name, "BYTES", shape, bytes([byte]) * size),
        st.sampled_from("ab"),
        st.sampled_from([(1,), (1, 1)]),
        st.sampled_from([0, 5, 5, 6, LARGE]),
        st.integers(0, 255),
    ),
    max_size=2,
)
PARAMETERS = st.sampled_from([None, {}, {"a": 1}])


@exact
@given(
    st.lists(
        st.builds(Request, TENSORS, st.sampled_from(["", "id"]), PARAMETERS, key=st.integers(0)),
        max_size=12,
    )
)
def test_each_request_of_a_batch_arrives_with_its_own_fields(requests):
    def whole(batch):
        return [(fields(r.inputs), r.id, r.parameters, r.outputs, r.key) for r in batch]

    packed = packing.pack_requests(requests, buffers := [])
    assert whole(packing.unpack_requests(packed, buffers)) == whole(requests)


ERRORS = st.sampled_from([None, None, ServingError("no", Code.UNAVAILABLE)])


@exact
@given(
    st.lists(
        st.none() | st.builds(Response, st.none() | TENSORS, PARAMETERS, ERRORS, st.booleans()),
        max_size=12,
    )
)
def test_each_response_of_a_batch_arrives_with_its_own_fields(responses):
    def whole(batch):
        return [r and (fields(r.outputs), r.parameters, str(r.error), r.final) for r in batch]

    packed = packing.pack_responses(responses, buffers := [])
    assert whole(packing.unpack_responses(packed, buffers)) == whole(responses)
