"""Start quickly: a worker's template makes its imports while the server makes its own."""

import contextlib
import gc
import importlib
from collections.abc import Iterator


@contextlib.contextmanager
def prestart_and_import(own: str, workers: str, threads: int) -> Iterator[None]:
    """`own` and `workers` name a module each. See `spawning.head_start`."""
    from modelport.engine.workers import prestart

    with prestart.prestart(workers, threads):
        gc.disable()  # imports make no garbage, and collections take a tenth of their time
        importlib.import_module(own)
        gc.freeze()
        gc.enable()
        yield
