"""A worker's life: load the model, then read a batch, run it and write the answers."""

from __future__ import annotations

import atexit
import faulthandler
import logging
import os
from collections.abc import Sequence
from time import perf_counter_ns

from modelport import runtimes
from modelport.core import frames
from modelport.core.allocator import keep_freed_memory
from modelport.core.contract import Launch, Runtime
from modelport.core.errors import SetupError, summary
from modelport.core.frames import Tag
from modelport.core.messages import Request, Response
from modelport.core.shaping import Shaping
from modelport.core.spec import ModelSpec
from modelport.core.tensor import Buffer
from modelport.worker.host import WorkerHost, format_traceback


def main(socket_fd: int, memory_fd: int, *counters: int) -> None:
    faulthandler.enable()  # a crash in native code still leaves a Python traceback
    keep_freed_memory()
    host = WorkerHost(socket_fd, memory_fd, counters)
    try:
        runtime = _load(host)
    except (Exception, SystemExit) as error:
        if not isinstance(error, SetupError):
            host.log(logging.ERROR, format_traceback(error))
        host.channel.send(
            Tag.FAILED, str(error) if isinstance(error, SetupError) else summary(error)
        )
        os._exit(1)
    while True:
        tag, requests, _ = host.next_order()
        if tag == Tag.STOP:
            break
        if tag == Tag.BATCH or host.claim(requests):
            _run(host, runtime, requests, shaped=tag == Tag.NEXT)
    try:
        runtime.stop()
    except Exception as error:
        host.report(error)
    atexit._run_exitfuncs()  # without waiting, as a normal exit would, for the model's threads
    os._exit(0)


def _load(host: WorkerHost) -> Runtime:
    launch = Launch(**host.next_order()[1])
    host.model = launch.name
    runtime = runtimes.open_model(launch, host)
    signature = runtime.signature(launch.trial) if launch.first else None
    config = runtime.complete_config() if launch.first and launch.auto_complete else None
    host.channel.send(Tag.OPENED, (signature and signature.to_wire(), config))

    spec = ModelSpec.from_wire(host.next_order()[1])
    host.shaping = Shaping(spec)
    runtime.start(spec)
    host.channel.send(Tag.STARTED, None)
    return runtime


def _run(host: WorkerHost, runtime: Runtime, requests: list[Request], shaped: bool) -> None:
    began = perf_counter_ns()
    if not shaped:
        host.shaping.incoming(requests)
    called = perf_counter_ns()
    raised = False
    responses: Sequence[Response | None]
    try:
        responses = runtime.run(requests)
    except (Exception, SystemExit) as error:
        raised = True
        responses = [Response(error=host.report(error))] * len(requests)
    returned = perf_counter_ns()

    buffers: list[Buffer] = []
    packed: list[object] = []
    for request, response in zip(requests, responses):
        if response is None:
            packed.append(None)
        else:
            host.shaping.outgoing(request, response)
            host.forget(request.key)
            packed.append(frames.pack_response(response, buffers))
    durations = (called - began, returned - called, perf_counter_ns() - returned)
    host.channel.send(Tag.DONE, (packed, raised, durations, host.rescheduled), buffers)
    host.rescheduled.clear()
