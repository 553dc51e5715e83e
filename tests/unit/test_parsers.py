"""The fuzzers' targets, on their seeds and on each input that has broken one."""

import struct

import numpy as np
import pytest

import targets
from modelport.content import array_formats
from modelport.core import units
from modelport.core.errors import ServingError, SetupError

ZIP = targets.saved(targets.zipped)
NO_CHARACTER = b"a\0\x80\0"


def npy(dtype):
    return targets.saved(np.save, np.frombuffer(NO_CHARACTER, dtype))


@pytest.mark.parametrize("name", targets.TARGETS)
def test_a_seed_that_is_cut_anywhere_is_read_or_rejected(name):
    run, seeds = targets.TARGETS[name]
    assert seeds
    for seed in seeds:
        for end in range(len(seed), -1, -1 - len(seed) // 100):
            run(seed[:end])  # which holds the assertions


@pytest.mark.parametrize("dtype", ["<U1", ">U1", [("x", "<U1")]])
def test_an_npy_string_that_is_no_unicode(dtype):
    with pytest.raises(ServingError, match="a code that is no character"):
        array_formats.read_npy(npy(dtype))


def test_seconds_with_a_separator_that_only_strip_takes_for_a_space():
    assert units.seconds("1\x1e") == 1


@pytest.mark.parametrize(
    "data",
    [ZIP[:-6] + struct.pack("<I", 1 << 20) + ZIP[-2:], ZIP.replace(b"ca/bPK", b"c\0/bPK")],
    ids=["an offset before the start", "a damaged link"],
)
def test_an_archives_own_fault_is_not_taken_for_the_disks(data):
    with pytest.raises(SetupError, match=r"m\.zip cannot be unpacked"):
        targets.archive(data)
