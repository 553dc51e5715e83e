"""What this machine offers."""

import os
import subprocess
import sys

# In a process of its own, so that the server never loads the CUDA driver.
_COUNT_GPUS = """
import ctypes
try:
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    print(0 if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) else count.value)
except OSError:
    print(0)
"""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_gpus() -> int:
    """The driver's own count, which respects CUDA_VISIBLE_DEVICES."""
    command = [sys.executable, "-I", "-S", "-c", _COUNT_GPUS]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout
    return int(output) if output.strip().isdigit() else 0
