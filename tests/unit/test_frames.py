"""Frames and shared memory, with no process on the other end."""

import mmap

from hypothesis import given, settings
from hypothesis import strategies as st

from modelport.ipc.frames import Framer, Tag
from modelport.ipc.shared_memory import Arena


@settings(max_examples=300, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(st.booleans(), st.lists(st.integers(1, 3000), max_size=2), st.integers(0, 5000)),
        max_size=30,
    )
)
def test_buffers_arrive_whole_however_the_ring_wraps_or_overflows(steps):
    """At each step one side sends a frame, and the other reads some of what is on its way."""
    one, two = (mmap.mmap(-1, 4096 + mmap.PAGESIZE) for _ in range(2))
    ends = [Framer(one, two), Framer(two, one)]
    wires, sent, received = [b"", b""], [[], []], [[], []]
    for number, (side, sizes, read) in enumerate(steps):
        buffers = [bytes([number * 2 + i]) * size for i, size in enumerate(sizes)]
        sent[side].append((Tag.PART, number, buffers))
        wires[side] += ends[side].encode(Tag.PART, number, buffers)
        received[side] += ends[not side].feed(wires[side][:read])
        wires[side] = wires[side][read:]
    for side in (0, 1):
        assert received[side] + ends[not side].feed(wires[side]) == sent[side]


def test_steady_traffic_stays_on_the_first_pages():
    arena = Arena(mmap.mmap(-1, 1 << 20), 1 << 20)
    offsets = [arena.take(100)]
    for taken in range(1, 50):
        offsets.append(arena.take(100))
        arena.free(taken)
    assert set(offsets) == {0, 100}
