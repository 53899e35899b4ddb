"""JSON Lines, and arrays of objects. Importing this loads pyarrow.

Kernels take the plain columns, and pyarrow parses what it can of the others. Python's parser takes
the rest, such as `NaN` and mixed types, and has the last word on what is bad.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.json as arrow_json

from jaxdata.formats.arrow.columns import columns_of
from jaxdata.formats.text import kinds
from jaxdata.formats.text.kinds import Kind, Shapes
from jaxdata.formats.text.syntax import Header, Survey, Syntax, one_batch, rows_found
from jaxdata.indices import Indices

MOST_DEPTH = 64


class Json(Syntax):
    name = "jsonl"
    # Arrow gives every row a slot for every key, and each row may bring keys of its own.
    rows_at_once = 2048

    def header(self, head: bytes, final: bool) -> tuple[Header, int] | None:
        if not (final or head.strip()):
            return None
        is_array = head.lstrip().startswith(b"[")
        return {"array": is_array}, head.index(b"[") + 1 if is_array else 0

    def check_end(self, rest: bytes, header: Header) -> None:
        if header["array"] and b"]" not in rest:
            raise ValueError("The array is never closed, so the file is truncated.")

    def split(self, data: bytes, header: Header, final: bool) -> Indices:
        from jaxdata.formats.text import kernels

        kernel = kernels.json_elements if header["array"] else kernels.json_lines
        return rows_found(kernel, data, final, MOST_DEPTH)

    def join(self, rows: list[bytes]) -> bytes:
        return b"\n".join([row.replace(b"\n", b"\t") for row in rows])

    def problem_of(self, flaw: int, header: Header) -> str:
        from jaxdata.formats.text.kernels import TOO_DEEP

        if flaw == TOO_DEEP:
            return f"It is nested over {MOST_DEPTH} levels deep, which is the limit."
        return "It is not a JSON object. A file holds one object a line, or one array of objects."

    def survey(self, data: bytes, header: Header) -> Survey:
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            return _survey(data)
        rows = list(_by_python(data))
        found = kinds.merged({name: _kind_of(row[name]) for name in row} for row in rows)
        schema = pa.schema({name: kinds.arrow_type(kind) for name, kind in found.items()})
        return Survey(len(rows), found, _shapes(_batch_of(rows, schema), found))

    def parse(self, data: bytes, header: Header, schema: pa.Schema) -> pa.RecordBatch:
        try:
            return _parse(data, schema)
        except pa.ArrowException:
            return _batch_of(list(_by_python(data)), schema)


def _survey(data: bytes) -> Survey:
    from jaxdata.formats.text.json_members import Members

    plain: dict[str, Kind] = {}
    if members := Members.of(data):
        plain = members.plain_kinds()
        if len(plain) == len(members.names):
            return Survey(members.rows, plain, {})
        data = members.lines_with(members.names.keys() - plain)
    batch = _by_arrow(data, None)
    found = dict(zip(batch.schema.names, map(kinds.kind_of, batch.columns), strict=True))
    in_order = dict.fromkeys(members.names if members else ()) | plain | found
    return Survey(batch.num_rows, in_order, _shapes(batch, found))


def _parse(data: bytes, schema: pa.Schema) -> pa.RecordBatch:
    from jaxdata.formats.text.json_members import Members

    if not (members := Members.of(data)):
        return _by_arrow(data, schema)
    arrays = members.arrays(schema)
    others = [name for name, array in arrays.items() if array is None]
    # A row is bad even if its fault lies in a column that nobody wants.
    if left := members.unchecked().union(others):
        batch = _by_arrow(members.lines_with(left), pa.schema(map(schema.field, others)))
        arrays.update(zip(others, batch.columns, strict=True))
    return pa.record_batch([*arrays.values()], schema=schema)


def _by_arrow(data: bytes, schema: pa.Schema | None) -> pa.RecordBatch:
    others = "infer" if schema is None else "ignore"
    table = arrow_json.read_json(
        pa.BufferReader(data),
        arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
    )
    table.validate(full=True)  # Old releases let bad UTF-8 and broken lists through.
    return one_batch(table)


def _by_python(data: bytes) -> Iterator[dict[str, Any]]:
    for line in filter(bytes.strip, data.split(b"\n")):
        try:
            row = json.loads(line.decode())
            if not isinstance(row, dict):
                raise ValueError("It is not a JSON object.")
            if b"\\ud" in line.lower():
                json.dumps(row, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            place = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
            raise ValueError(f"It is not JSON: {place}. Each object needs one line.") from None
        except UnicodeDecodeError:
            raise ValueError("It is not UTF-8, which JSON must be. Save the file so.") from None
        except UnicodeEncodeError:
            raise ValueError("It has half of a surrogate pair, which is no character.") from None
        yield row


def _kind_of(value: Any) -> Kind:
    if isinstance(value, dict):
        return kinds.record({name: _kind_of(member) for name, member in value.items()})
    if isinstance(value, list):
        return [reduce(kinds.widened, map(_kind_of, value), None)]
    if type(value) is int and -kinds.INT64_END <= value < kinds.INT64_END:
        return "int64"
    return {type(None): None, bool: "bool", float: "float64"}.get(type(value), "text")


def _batch_of(rows: list[dict[str, Any]], schema: pa.Schema) -> pa.RecordBatch:
    arrays = [
        pa.array([_as_type(row.get(field.name), kind) for row in rows], kind)
        for field in schema
        for kind in [field.type]
    ]
    return pa.record_batch(arrays, schema=schema)


def _as_type(value: Any, kind: pa.DataType) -> Any:
    """In a column of text, any other value is its JSON."""
    if isinstance(value, dict) and isinstance(kind, pa.StructType):
        return {member.name: _as_type(value.get(member.name), member.type) for member in kind}
    if isinstance(value, list) and isinstance(kind, pa.ListType):
        inner = kind.value_type
        return [_as_type(item, inner) for item in value]
    if value is None or isinstance(value, str):
        return value
    if pa.types.is_string(kind):
        return json.dumps(value, ensure_ascii=False)
    return float(value) if pa.types.is_floating(kind) else value


def _shapes(batch: pa.RecordBatch, found: dict[str, Kind]) -> Shapes:
    return {
        column.name: list(shape)
        for field in batch.schema
        if isinstance(found[field.name], list | dict)
        for column in columns_of(field)
        if column.sizes and column.dtype != object
        if (shape := column.common_shape(batch.column(field.name)))
    }
