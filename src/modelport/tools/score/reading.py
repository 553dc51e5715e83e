"""Cut the input into parts for the workers to parse, and take the kept columns out of each."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, BinaryIO

import msgspec

from modelport.content import column_names, csv_layout, media_types, text
from modelport.core import table_requests
from modelport.core.errors import ServingError, clip, listing, summary
from modelport.core.messages import Parameters
from modelport.tools.score.formats import Format

_PART_ROWS, _PART_CHARACTERS = 8192, 2 << 20
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_NULL = msgspec.Raw(b"null")


@dataclass
class Part:
    """Some rows of the input, as a body for a table model."""

    body: bytes
    parameters: Parameters
    rows: int
    # By name: texts from a CSV, msgspec.Raw from JSON Lines, or an Arrow array from Parquet.
    kept: dict[str, Any]


@dataclass
class InputReader:
    """The parts of one file. `schema` is the model's trait. Unless it `splits`, there is one."""

    file: BinaryIO
    schema: Mapping[str, Any]
    kept: Sequence[str]
    encoding: str
    splits: bool
    _keys: Sequence[str] = ()  # of the kept columns in JSON Lines, as the file spells them

    def parts(self, file_format: Format) -> Iterator[Part]:
        """Raises ServingError for a file that cannot be read."""
        readers = {Format.CSV: self._csv, Format.JSON_LINES: self._json_lines}
        rows_before = 0
        try:
            for part in readers.get(file_format, self._parquet)():
                part.parameters[table_requests.ROWS_BEFORE] = rows_before
                part.parameters[table_requests.KEPT] = json.dumps(self.kept)
                rows_before += part.rows
                yield part
        except UnicodeError as error:
            raise ServingError(
                f"it is not {getattr(error, 'encoding', self.encoding)} text after row "
                f"{rows_before}; name its encoding, as in --encoding cp1252"
            ) from None

    def _is_full(self, rows: int, characters: int) -> bool:
        return self.splits and (rows >= _PART_ROWS or characters >= _PART_CHARACTERS)

    def _csv(self) -> Iterator[Part]:
        stream = text.reader(self.file, self.encoding)
        first = stream.readlines(csv_layout.SAMPLE)
        layout = csv_layout.find("".join(first), self.schema, self.kept)
        places = self._kept_positions(layout.header or ())
        lines: list[str] = []
        size = 0

        def remembered() -> Iterator[str]:
            nonlocal size
            for line in chain(islice(first, layout.lines_above, None), stream):
                lines.append(line)
                size += len(line)
                yield line

        def part() -> Part:
            parameters: Parameters = {
                table_requests.MEDIA_TYPE: media_types.CSV,
                table_requests.CSV_LAYOUT: json.dumps(layout._replace(lines_above=0)),
                table_requests.LINES_BEFORE: lines_before,
            }
            kept = {
                name: [fields[at] if at < len(fields) else "" for fields in rows]
                for name, at in zip(self.kept, places, strict=True)
            }
            return Part("".join(lines).encode(), parameters, len(rows), kept)

        rows: list[list[str]] = []
        lines_before = layout.lines_above
        for line, fields in csv_layout.records(remembered(), layout, lines_before):
            if not csv_layout.is_blank(fields):
                rows.append(fields)
                if self._is_full(len(rows), size):
                    yield part()
                    rows, lines_before, size = [], line, 0
                    lines.clear()
        if rows or (self.schema["takes_empty_row"] and "".join(lines).strip()):
            yield part()

    def _json_lines(self) -> Iterator[Part]:
        lines: list[str] = []
        lines_before = size = 0
        for line in text.reader(self.file, self.encoding):
            lines.append(line.rstrip("\r\n"))
            size += len(line)
            if self._is_full(len(lines), size) and line.strip():
                yield self._json_part(lines, lines_before)
                lines, lines_before, size = [], lines_before + len(lines), 0
        if any(line.strip() for line in lines):
            yield self._json_part(lines, lines_before)

    def _json_part(self, lines: list[str], lines_before: int) -> Part:
        numbered = [(n, line) for n, line in enumerate(lines, lines_before + 1) if line.strip()]
        records = [_raw_fields(number, line) for number, line in numbered] if self.kept else []
        if self.kept and not lines_before:
            keys = list(dict.fromkeys(key for record in records for key in record))
            self._keys = [keys[at] for at in self._kept_positions(keys)]
        kept = {
            name: [record.get(self._keys[at], _NULL) for record in records]
            for at, name in enumerate(self.kept)
        }
        parameters: Parameters = {
            table_requests.MEDIA_TYPE: media_types.JSON_LINES[0],
            table_requests.LINES_BEFORE: lines_before,
        }
        return Part("\n".join(lines).encode(), parameters, len(numbered), kept)

    def _parquet(self) -> Iterator[Part]:
        import pyarrow
        import pyarrow.parquet

        try:
            file = pyarrow.parquet.ParquetFile(self.file, pre_buffer=False, buffer_size=1 << 20)
            names = file.schema_arrow.names
            kept = [names[at] for at in self._kept_positions(names)]
            if self.schema["named"] and not self.schema["open"]:
                features = [feature["name"] for feature in self.schema["features"]]
                if None not in (places := column_names.positions(names, features)):
                    names = list(dict.fromkeys([*(names[at or 0] for at in places), *kept]))
            size = _PART_ROWS if self.splits else max(1, file.metadata.num_rows)
            batches = file.iter_batches(size, columns=names, use_threads=False)
            tables = (pyarrow.Table.from_batches([batch]) for batch in batches)
            for table in tables if self.splits else [file.read(names)]:
                body = io.BytesIO()
                pyarrow.parquet.write_table(table, body, compression="none")
                columns = dict(zip(self.kept, map(table.column, kept), strict=True))
                parameters: Parameters = {table_requests.MEDIA_TYPE: media_types.PARQUET[0]}
                if table.num_rows:
                    yield Part(body.getvalue(), parameters, table.num_rows, columns)
        except (pyarrow.ArrowException, OSError) as error:
            raise ServingError(f"it is not valid Parquet: {clip(summary(error), 200)}") from None

    def _kept_positions(self, columns: Sequence[str]) -> list[int]:
        places = column_names.positions(columns, self.kept)
        if absent := [name for name, at in zip(self.kept, places, strict=True) if at is None]:
            names = clip(listing(columns), 300)
            present = f"its columns are {names}" if columns else "it has no header"
            raise ServingError(f"--keep names {listing(absent)}, and {present}")
        return [at for at in places if at is not None]


def _raw_fields(number: int, line: str) -> dict[str, msgspec.Raw]:
    try:
        return _FIELDS.decode(line)
    except (msgspec.DecodeError, RecursionError):
        pass
    try:  # Python's own writer gives NaN for a missing number
        return {key: msgspec.Raw(json.dumps(value)) for key, value in json.loads(line).items()}
    except (ValueError, AttributeError, RecursionError):
        raise ServingError(f"line {number} is not a JSON object") from None
