"""Read a table from JSON or JSON Lines, in the forms of pandas, MLflow, KServe and SageMaker."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.content import column_names, media_types, nested
from modelport.core.errors import ServingError, clip
from modelport.runtimes.tabular.parsing.table import Table, objects, of_array
from modelport.runtimes.tabular.schema import INPUT, Schema

_MLFLOW = ("dataframe_split", "dataframe_records")
_WRAPPERS = (*_MLFLOW, "instances", "inputs", INPUT)
_BESIDE_WRAPPERS = ("params", "parameters", "signature_name", "id")
_ROW_WRAPPERS = (INPUT, "features")


def read(text: str, schema: Schema) -> Table:
    """Read a JSON body. Several values that each have a line are JSON Lines, whatever its type."""
    first, _, rest = text.strip().partition("\n")
    if rest and first.rstrip()[-1:] in ("}", "]") and rest.lstrip()[:1] == first[:1]:
        return read_lines(text, schema)
    return _Reader(schema).table(media_types.read_json(text))


def read_lines(text: str, schema: Schema, rows_before: int = 0, lines_before: int = 0) -> Table:
    rows, lines = [], []
    for number, line in enumerate(text.split("\n"), lines_before + 1):
        if line.strip():
            try:
                rows.append(json.loads(line))
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "it is nested too deeply")
                raise ServingError(f"line {number} is not valid JSON: {cause}") from None
            lines.append(number)
    reader = _Reader(schema, Table((), rows_before=rows_before, line_of=lines.__getitem__))
    if rows and not isinstance(rows[0], (dict, list)):
        rows = [[value] for value in rows]
    table = reader.of_rows(rows)
    table.rows_before, table.line_of = rows_before, lines.__getitem__
    return table


class _Reader:
    def __init__(self, schema: Schema, labels: Table | None = None) -> None:
        """`labels` names the rows in messages."""
        self._schema = schema
        self._width = None if schema.is_open else len(schema.features)
        self._label = (labels or Table(())).label

    def table(self, value: Any) -> Table:
        if isinstance(value, list):
            return self._of_list(value)
        if not isinstance(value, dict):
            return self._of_arrays([value])
        keys = [key for key in value if key not in _BESIDE_WRAPPERS]
        if len(keys) == 1 and keys[0] in _WRAPPERS and not self._is_feature(keys[0]):
            inner = value[keys[0]]
            table = self._of_split(inner) if keys[0] == _MLFLOW[0] else self.table(inner)
            if keys[0] in _MLFLOW:  # MLflow takes the keys' order for that of the columns
                table.is_mlflow = table.is_ordered = True
            return table
        if isinstance(value.get("data"), list) and not self._is_feature_list(value):
            if isinstance(value.get("schema"), dict):
                return self._of_table_schema(value)
            if value.keys() <= {"columns", "index", "data", "name"}:
                return self._of_split(value)
        return self._of_object(value)

    def of_rows(self, rows: list[Any]) -> Table:
        if not rows or not all(isinstance(row, dict) for row in rows):
            return self._of_arrays(rows)
        for key in _ROW_WRAPPERS:
            if not self._is_feature(key) and all(row.keys() == {key} for row in rows):
                return self._of_arrays([row[key] for row in rows])
        return self._of_records(rows)

    def _is_feature(self, key: str) -> bool:
        return self._schema.is_named and key in self._schema.names

    def _is_feature_list(self, value: dict[str, Any]) -> bool:
        """Whether its `data` is the column of a feature of that name."""
        return self._is_feature("data") and not isinstance((*value["data"], 0)[0], (list, dict))

    def _of_list(self, items: list[Any]) -> Table:
        """KServe's clients send a list of frames, each with its columns by name."""
        first = items[0] if items and isinstance(items[0], dict) else {}
        is_frame = first and all(isinstance(value, (list, dict)) for value in first.values())
        if not is_frame or (len(first) == 1 and not self._is_feature(*first)):
            return self.of_rows(items)
        rows = []
        for frame in map(self.table, items):
            rows += [dict(zip(frame.names or (), row)) for row in zip(*frame.columns)]
        return self._of_records(rows)

    def _of_arrays(self, rows: list[Any]) -> Table:
        try:
            array = nested.as_array(rows)
        except ValueError:
            sizes = [len(row) if isinstance(row, list) else 1 for row in rows]
            expected = self._width or sizes[0]
            at = next((at for at, size in enumerate(sizes) if size != expected), None)
            if at is None:
                raise ServingError("the JSON's rows differ in depth") from None
            message = f"{self._label(at)} has {sizes[at]} values; expected {expected}"
            raise ServingError(message) from None
        if not (self._schema.is_numeric or self._schema.is_open):
            array = np.array(rows, object)  # so that one column's floats do not change the others
        return of_array(array, self._width)

    def _of_records(self, records: list[dict[str, Any]]) -> Table:
        """Read records. A key that one leaves out is a missing value, unless it is misspelt."""
        keys = dict.fromkeys(records[0])
        if any(record.keys() != keys.keys() for record in records):
            keys = dict.fromkeys(key for record in records for key in record)
            self._check_spelling(records, list(keys))
        columns = [objects([record.get(key) for record in records]) for key in keys]
        return Table(columns, list(keys), is_ordered=False)

    def _check_spelling(self, records: list[dict[str, Any]], keys: list[str]) -> None:
        indices = column_names.positions(keys, self._schema.names)
        used = [keys[at] for at in indices if at is not None]
        for key in used:
            beside = set(used).union(*(record for record in records if key in record))
            for at, record in enumerate(records):
                if key not in record and (stray := record.keys() - beside):
                    raise ServingError(
                        f"{self._label(at)} has the key `{clip(min(stray))}` and lacks "
                        f"`{clip(key)}`; send null for a missing value"
                    )

    def _of_object(self, value: dict[str, Any]) -> Table:
        """One record, a list for each column, or pandas' forms `columns` and `index`."""
        if not value:
            raise ServingError("the table has no rows")
        items = list(value.values())
        if all(isinstance(item, dict) for item in items):
            if not self._are_columns(list(value), list(items[0])):
                return self._of_records(items)
            labels = dict.fromkeys(label for item in items for label in item)
            items = [[item.get(label) for label in labels] for item in items]
        lengths = {len(x) if isinstance(x, list) else None for x in self._used(value, items)}
        if None in lengths or not lengths:
            return self._of_records([value])
        if len(lengths) > 1:
            raise ServingError(
                f"the columns differ in length: {clip(sorted(filter(None, lengths)))}"
            )
        (length,) = lengths
        fitting = {k: v for k, v in zip(value, items) if isinstance(v, list) and len(v) == length}
        return Table(list(map(objects, fitting.values())), list(fitting), is_ordered=False)

    def _used(self, value: dict[str, Any], items: list[Any]) -> list[Any]:
        if self._schema.is_open or not self._schema.is_named:
            return items
        indices = column_names.positions(list(value), self._schema.names)
        return [items[at] for at in indices if at is not None]

    def _are_columns(self, outer: list[str], inner: list[str]) -> bool:
        """Whether the outer keys of an object of objects name the columns, and not the rows."""
        outer_fit, inner_fit = self._fit(outer), self._fit(inner)
        if outer_fit == inner_fit and outer_fit[0] and len(outer) > 1:
            raise ServingError(
                "both the outer and the inner keys may name the columns; "
                "send pandas' `split` or `records` form"
            )
        return outer_fit >= inner_fit

    def _fit(self, keys: list[str]) -> tuple[int, bool]:
        indices = column_names.positions(keys, self._schema.names)
        return len(indices) - indices.count(None), len(keys) == len(indices)

    def _of_split(self, value: Any) -> Table:
        rows = value.get("data") if isinstance(value, dict) else None
        names = value.get("columns") if isinstance(value, dict) else None
        if not isinstance(rows, list) or not isinstance(names, (list, type(None))):
            raise ServingError("expected an object with the lists `columns` and `data`")
        if names is None:
            return self._of_arrays(rows)
        rows = rows if all(isinstance(row, list) for row in rows) else [rows]
        for at, row in enumerate(rows):
            if len(row) != len(names):
                raise ServingError(
                    f"{self._label(at)} has {len(row)} values; expected {len(names)}, "
                    "one for each of `columns`"
                )
        columns = [objects([row[at] for row in rows]) for at in range(len(names))]
        return Table(columns, list(map(str, names)))

    def _of_table_schema(self, value: dict[str, Any]) -> Table:
        """pandas' `table` form, which has the columns' order and types."""
        fields, index = _objects(value["schema"].get("fields")), value["schema"].get("primaryKey")
        names = [str(field.get("name")) for field in fields]
        is_index = isinstance(index, list)
        names = [n for n in names if self._is_feature(n) or not (is_index and n in index)]
        rows = _objects(value["data"])
        dates = {str(field.get("name")) for field in fields if field.get("type") == "datetime"}
        columns = [objects([row.get(name) for row in rows]) for name in names]
        return Table(columns, names, dates=frozenset(dates))


def _objects(value: Any) -> Sequence[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise ServingError("pandas' `table` form needs lists of objects in `fields` and `data`")
    return value
