"""What this machine offers."""

import asyncio
import os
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


async def count_gpus() -> int:
    """The driver's own count, which respects CUDA_VISIBLE_DEVICES."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-I", "-S", "-c", _COUNT_GPUS, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    return int(output) if output.strip().isdigit() else 0
