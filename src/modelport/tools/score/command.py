"""Load a model in workers of this process, send them a file's parts, and write the results."""

import asyncio
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np

from modelport.content import conversions
from modelport.core import payload, table_requests
from modelport.core.errors import ServingError, SetupError, listing
from modelport.core.messages import Request, Response
from modelport.core.spec import ModelSpec
from modelport.core.tensor import Tensor
from modelport.engine.engine import Engine
from modelport.engine.scheduling.model import Servable
from modelport.system import machine, terminal
from modelport.system.terminal import plain
from modelport.tools.score import formats, writing
from modelport.tools.score.reading import InputReader, Part
from modelport.tools.score.writing import Columns, OutputWriter

_BYTES_FOR_A_WORKER = 128 << 10  # a smaller file is scored sooner than another worker starts
_LOG_EVERY = 5.0  # seconds between lines of progress, where there is no terminal


class ModelHost(Protocol):
    """A server of the model that has no ports."""

    engine: Engine

    async def load(self) -> dict[str, str]: ...

    async def stop(self) -> None: ...


@dataclass(frozen=True)
class ScoreOptions:
    """The arguments of `modelport score`. `host` is given the number of workers."""

    host: Callable[[int], ModelHost]
    input: Path
    output: Path
    kept: Sequence[str]
    outputs: Sequence[str]
    workers: int | None
    encoding: str
    splits: bool  # whatever the model shows of its rows


async def run(options: ScoreOptions) -> int:
    """Returns the exit status. Raises SetupError."""
    input_format, output_format = map(formats.format_of, (options.input, options.output))
    try:
        file = options.input.open("rb")
    except OSError as error:
        raise SetupError(f"{options.input} cannot be read: {error.strerror}") from None
    with file:
        if options.output.exists() and options.output.samefile(options.input):
            raise SetupError("--output names the input; choose another file")
        size, began = options.input.stat().st_size, time.monotonic()
        needed = min(machine.cores(), 1 + size // _BYTES_FOR_A_WORKER)
        host = options.host(options.workers or needed)
        try:
            async with terminal.ticking(lambda: "Loading the model"):
                if await host.load():  # the log has the cause
                    return 1
            job = _Job(_only_model(host.engine), options, file, size)
            with writing.atomic_writer(options.output, output_format) as writer:
                async with terminal.ticking(job.progress):
                    await job.run(input_format, writer, 2 * (options.workers or needed))
        except ServingError as error:
            raise SetupError(f"{options.input}: {plain(error.message, 2000)}") from None
        finally:
            await host.stop()
    seconds = time.monotonic() - began
    print(f"Scored {job.rows:,} rows in {seconds:.1f} s: {options.output}", file=sys.stderr)
    return 0


def _only_model(engine: Engine) -> Servable:
    names = sorted({spec.name for spec, _ in engine.statistics()})
    if len(names) != 1:
        raise SetupError(f"the path holds the models {listing(names)}; name the folder of one")
    model = engine.model(names[0], None)
    if model.spec.traits.table is None:
        raise SetupError(
            f"`{names[0]}` is no table model; expected one of scikit-learn, XGBoost, LightGBM, "
            "CatBoost, Treelite or MLflow"
        )
    return model


class _Job:
    def __init__(self, model: Servable, options: ScoreOptions, file: BinaryIO, size: int) -> None:
        self._model, self._options, self._file, self._size = model, options, file, size
        self._schema = model.spec.traits.table or {}
        self._outputs = tuple(options.outputs) or model.spec.default_outputs
        self._logged = time.monotonic()
        self.rows = 0

    def progress(self) -> str:
        share = 1.0 if self._file.closed else self._file.tell() / max(1, self._size)
        return f"{self.rows:,} rows scored, {share:.0%} of the file read"

    async def run(
        self, file_format: formats.Format, writer: OutputWriter, max_pending: int
    ) -> None:
        options, spec = self._options, self._model.spec
        splits = options.splits or spec.batched
        if not splits and self._size > _BYTES_FOR_A_WORKER:
            print(
                f"The whole file goes to the model in one call, since {spec.batching_reason}. If "
                "no row affects another's result, --split uses every core and little memory.",
                file=sys.stderr,
            )
        reader = InputReader(self._file, self._schema, options.kept, options.encoding, splits)
        pending: deque[tuple[Part, asyncio.Future[Response]]] = deque()
        for part in reader.parts(file_format):
            pending.append((part, self._submit(part)))
            await asyncio.sleep(0)  # so that a free worker gets it at once
            while pending and (len(pending) > max_pending or pending[0][1].done()):
                await self._write(*pending.popleft(), writer)
        while pending:
            await self._write(*pending.popleft(), writer)
        if not self.rows:
            raise ServingError("it has no rows")

    def _submit(self, part: Part) -> asyncio.Future[Response]:
        future: asyncio.Future[Response] = asyncio.get_running_loop().create_future()
        tensors, part.body = payload.wrap(part.body, table_requests.BODY), b""
        request = Request(tensors, "", part.parameters, self._outputs)
        try:
            self._model.submit(
                request, lambda got: None if future.done() else future.set_result(got)
            )
        except ServingError as error:
            raise SetupError(error.message) from None
        return future

    async def _write(
        self, part: Part, future: asyncio.Future[Response], writer: OutputWriter
    ) -> None:
        response, spec = await future, self._model.spec
        if response.error is not None:
            error = response.error
            raise error.reworded(error.detail) if error.model == spec.name else error
        columns = dict(part.kept)
        for tensor in response.outputs or ():
            results = _result_columns(tensor, part.rows, spec, self._schema)
            if clash := columns.keys() & results.keys():
                raise SetupError(f"--keep names {listing(clash)}, which is a result's name too")
            columns |= results
        writer.write(columns)
        self.rows += part.rows
        if not terminal.takes_codes(sys.stderr) and time.monotonic() > self._logged + _LOG_EVERY:
            self._logged = time.monotonic()
            print(self.progress(), file=sys.stderr, flush=True)


def _result_columns(
    tensor: Tensor, rows: int, spec: ModelSpec, schema: Mapping[str, Any]
) -> Columns:
    """An output with several values in a row has a column for each: by class, or by number."""
    if tensor.shape[:1] != (rows,):
        raise SetupError(
            f"output `{tensor.name}` of `{spec.name}` has shape {list(tensor.shape)}; "
            f"expected a row for each of the {rows} rows that it was given"
        )
    width = math.prod(tensor.shape[1:])
    matrix = conversions.plain_array(tensor).reshape(rows, width)
    if width == 1:
        return {tensor.name: matrix[:, 0]}
    is_by_class = tensor.name.startswith("predict") and len(schema["classes"]) == width
    labels = schema["classes"] if is_by_class else range(width)
    return {
        f"{tensor.name}_{x}": np.ascontiguousarray(matrix[:, at]) for at, x in enumerate(labels)
    }
