"""Turn a request into a `Table`, whether it has tensors or a body."""

from __future__ import annotations

import base64
import io
import json
from typing import Any

import numpy as np

from modelport.content import column_names, media_types
from modelport.content.csv_layout import Layout
from modelport.core import extras, payload, table_requests
from modelport.core.errors import ServingError, clip, summary
from modelport.core.messages import Request
from modelport.core.tensor import Array, Tensor, bf16_to_float, to_array
from modelport.runtimes.tabular.parsing import csv_bodies, json_bodies
from modelport.runtimes.tabular.parsing.table import Source, Table, objects, of_array
from modelport.runtimes.tabular.schema import INPUT, Schema

_MAX_PARQUET_VALUES, _MAX_PARQUET_BYTES = 1 << 26, 1 << 30


def read(request: Request, schema: Schema, content_types: dict[str, str]) -> Table:
    """Return a request's table. MLServer's `content_types`, by input, yield to the request's."""
    parameters: dict[str, Any] = request.parameters or {}
    if table_requests.MEDIA_TYPE not in parameters:
        prefix = table_requests.CONTENT_TYPE
        sent = {k[len(prefix) :]: v for k, v in parameters.items() if k.startswith(prefix)}
        return _of_tensors(request.inputs, schema, {**content_types, **sent})
    body, media_type = payload.unwrap(request.inputs), parameters[table_requests.MEDIA_TYPE]
    layout = parameters.get(table_requests.CSV_LAYOUT)
    part = csv_bodies.FilePart(
        json.loads(parameters.get(table_requests.KEPT, "[]")),
        parameters.get(table_requests.ROWS_BEFORE, 0),
        parameters.get(table_requests.LINES_BEFORE, 0),
        Layout(*json.loads(layout)) if layout else None,
    )
    try:
        if media_type in media_types.PARQUET:
            table = _of_parquet(bytes(body), schema)
        else:
            text = media_types.text(body, parameters.get(table_requests.CHARSET, ""))
            if media_type in media_types.JSON_LINES:
                table = json_bodies.read_lines(text, schema, part.rows_before, part.lines_before)
            elif media_type == media_types.JSON:
                table = json_bodies.read(text, schema)
            else:
                table = csv_bodies.read(text, schema, part)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        command = extras.command(extras.OF_PACKAGE.get(package, package))
        message = f"this body needs {package}, which is not installed; run {command}"
        raise ServingError(message, status=415) from None
    table.rows_before = part.rows_before
    names = table.names
    if names is None or (schema.is_named and schema.takes_other_columns):
        return table
    if schema.is_named:
        indices = [at for at, n in enumerate(names) if n in schema.names or n not in part.kept]
    else:
        indices = csv_bodies.unnamed_positions(names, len(schema.features), part.kept)
    table.names = [names[at] for at in indices]
    table.columns = [table.columns[at] for at in indices]
    return table


def _of_tensors(tensors: list[Tensor], schema: Schema, content_types: dict[str, str]) -> Table:
    if not tensors:
        raise ServingError("the request has no inputs")
    arrays = [_array(tensor, content_types.get(tensor.name, "")) for tensor in tensors]
    names = [tensor.name for tensor in tensors]
    dates = frozenset(name for name in names if content_types.get(name) == "datetime")
    if len(tensors) == 1 and not dates and not _is_a_column(tensors[0], schema):
        return of_array(arrays[0], None if schema.is_open else len(schema.features), Source.TENSORS)
    for name, array in zip(names, arrays):
        if array.shape[1:] not in ((), (1,)) or array.size != arrays[0].size:
            rows = arrays[0].size if array is not arrays[0] else -1
            raise ServingError(
                f"input `{clip(name)}` has shape {list(array.shape)}; expected [{rows}] or "
                f"[{rows}, 1], since each input is a column"
            )
    return Table([array.reshape(-1) for array in arrays], names, Source.TENSORS, dates=dates)


def _is_a_column(tensor: Tensor, schema: Schema) -> bool:
    """A lone tensor that has no feature's name is the whole table, whatever it is called."""
    if not schema.is_named or (tensor.name == INPUT and tensor.shape[1:] not in ((), (1,))):
        return False
    return column_names.folded(tensor.name) in map(column_names.folded, schema.names)


def _array(tensor: Tensor, content_type: str) -> Array:
    array = to_array(tensor)
    if tensor.datatype != "BYTES":
        return bf16_to_float(array) if tensor.datatype == "BF16" else array
    values = []
    for at, item in enumerate(array.flat):
        try:
            values.append(None if item == table_requests.NULL else _element(item, content_type))
        except (ValueError, RecursionError) as error:
            raise ServingError(
                f"input `{clip(tensor.name)}` is not {content_type or 'UTF-8 text'} "
                f"at element {at}: {clip(error)}"
            ) from None
    return objects(values).reshape(array.shape)


def _element(item: bytes, content_type: str) -> Any:
    if content_type == "pd_json":  # MLServer's PandasCodec, for a column that is not all text
        return json.loads(item)
    return (base64.b64decode(item, validate=True) if content_type == "base64" else item).decode()


def _of_parquet(body: bytes, schema: Schema) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(body))
        names = file.schema_arrow.names
        if schema.is_named and not schema.is_open:
            indices = column_names.positions(names, schema.names)
            names = [names[at] for at in indices if at is not None] or names[:1]
        else:
            names = [name for name in names if not name.startswith("__index_level_")]
        _check_size(file.metadata, len(names))
        # Texts stay in their dictionaries, so a long one that many rows repeat is held once.
        file = pyarrow.parquet.ParquetFile(io.BytesIO(body), read_dictionary=names)
        table = file.read(names, use_threads=False)
        series = [table.column(name).to_pandas(use_threads=False) for name in names]
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        raise ServingError(f"the body is not valid Parquet: {clip(summary(error), 200)}") from None
    types = [table.schema.field(name).type for name in names]
    dates = frozenset(name for name, each in zip(names, types) if pyarrow.types.is_timestamp(each))
    return Table([np.asarray(column) for column in series], names, dates=dates)


def _check_size(metadata: Any, width: int) -> None:
    groups = (metadata.row_group(at) for at in range(metadata.num_row_groups))
    size = sum(group.total_byte_size for group in groups)
    if metadata.num_rows * width > _MAX_PARQUET_VALUES or size > _MAX_PARQUET_BYTES:
        raise ServingError(
            f"the Parquet body has {metadata.num_rows} rows in {size} bytes; expected at most "
            f"{_MAX_PARQUET_VALUES} values and {_MAX_PARQUET_BYTES} bytes, so send fewer rows",
            status=413,
        )
