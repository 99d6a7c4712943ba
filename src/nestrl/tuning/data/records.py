"""Read and write JSON, JSON Lines and Parquet, which hold a record for each row.

pandas would turn 7 into 7.0 beside a missing value, so `json` and pyarrow are called directly.
"""

import io
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nestrl.store.documents import unique_fields
from nestrl.tuning.data.chats import chat_row, is_chat, turns_of
from nestrl.tuning.data.names import counted, listed, plain_name, role_word
from nestrl.tuning.data.table import Added, Table, check_size
from nestrl.types.errors import UserError
from nestrl.types.strict import MAX_DEPTH, TOO_DEEP, is_deeper

MAX_BRACKETS = 10_000_000
_VALUE_START = re.compile(r"[^\s\ufeff]")


def is_json(path: Path, text: str) -> bool:
    """Whether the text starts as JSON does. A CSV file can begin with `[urgent]` too."""
    start = text[:1000].lstrip()
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return bool(re.match(r'[{\[]|//|"(?![^"\n]*"[,;\t])', start))
    return "\t" not in start.partition("\n")[0] and bool(re.match(r'\{\s*"|\[\s*[\[{"]', start))


def read_json(path: Path, text: str) -> Table:
    values, lines = _values(path, text)
    records, notes = values, list[str]()
    if len(values) == 1:
        records = _records_in(path, values, notes)
        check_size(path, len(records), 1)
        lines = [f"item {n}" for n in range(1, len(records) + 1)]
    for line, record in zip(lines, records, strict=True):
        if is_deeper(record, MAX_DEPTH + 1):
            raise UserError(f"{path}:{line}: {TOO_DEEP}")
    if all(isinstance(record, list) for record in records):
        check_size(path, len(records), max(map(len, records), default=0))
        return Table(path, records, lines, notes=notes)
    if not any(isinstance(record, dict) for record in records):
        values = records = [{"text": record} for record in records]

    def extended(added: Added) -> bytes:
        for n in added.keys() - {0}:
            records[n - 1].update(zip(added[0], added[n], strict=True))
        is_document = values is not records and path.suffix.lower() == ".json"
        return json_bytes(values, 2 if is_document else None)

    rows = _rows(path, records, lines)
    return Table(
        path,
        rows,
        ["", *lines],
        extended,
        notes,
        header=0,
        records=records,
        has_chats=_any_chat(records),
    )


def _any_chat(records: list[Any]) -> bool:
    return any(turns_of(record) for record in records if record)


def _values(path: Path, text: str) -> tuple[list[Any], list[str]]:
    """The top-level values and their lines: one for JSON, and many for JSON Lines."""
    if text.count("[") + text.count("{") > MAX_BRACKETS:
        raise UserError(f"{path}: over the limit of {MAX_BRACKETS:,} brackets; save a part of it")
    decoder = json.JSONDecoder(object_pairs_hook=unique_fields, strict=False)
    values, lines, line, start, end = list[Any](), [], 1, 0, 0
    while found := _VALUE_START.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line = line if values else error.lineno  # a line cut short shows only on the next
            near = text[max(start, error.pos - 20) : error.pos + 20]
            raise UserError(f"{path}:{line}: not valid JSON ({error.msg}) near {near!r}") from None
        except ValueError as error:
            raise UserError(f"{path}:{line}: {error}") from None
        except RecursionError:
            raise UserError(f"{path}:{line}: {TOO_DEEP}") from None
        values.append(value)
        lines.append(str(line))
        check_size(path, len(values), 1)
    return values, lines


def _records_in(path: Path, values: list[Any], notes: list[str]) -> list[Any]:
    """The records in a file's only value. Records made from columns replace it in `values`."""
    (value,) = values
    if not isinstance(value, dict) or any(map(is_chat, value, value.values())):
        return value if isinstance(value, list) else values
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [value["columns"], *value["data"]]
    tables = [k for k, v in value.items() if type(v) is list and v and type(v[0]) in (dict, list)]
    if tables and not (len(value) > 1 and all(map(role_word, value))):
        name = "train" if "train" in tables else max(tables, key=lambda k: len(value[k]))
        if others := [k for k in tables if k != name]:
            rows = counted(len(value[name]), "row")
            notes.append(f"read the {rows} under {name!r}, and not {listed(others)}")
        return [r.get("row", r) if isinstance(r, dict) else r for r in value[name]]
    parts = list(value.values())
    if set(map(type, parts)) not in ({list}, {dict}):
        return values
    check_size(path, max(map(len, parts)), 1)
    if isinstance(parts[0], list) and not any(map(role_word, value)):
        records = [{"text": text, "label": k} for k, texts in value.items() for text in texts]
    elif isinstance(parts[0], list):
        if len(set(map(len, parts))) > 1:
            raise UserError(f"{path}: the lists {listed(list(value))} differ in length")
        records = [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    elif all(map(str.isdigit, keys := dict.fromkeys(key for part in parts for key in part))):
        check_size(path, len(keys), len(parts))  # pandas writes this unless told otherwise
        records = [{name: part.get(key) for name, part in value.items()} for key in keys]
    else:
        return parts
    values[0] = records
    return records


def _rows(path: Path, records: list[Any], lines: list[str]) -> list[list[Any]]:
    """A header with every field, and then a row for each record."""
    names: dict[str, str] = {}
    objects = []
    for line, record in zip(lines, records, strict=True):
        if not isinstance(record, dict | None):
            raise UserError(f"{path}:{line}: not an object like the other rows; mend or remove it")
        row = chat_row(record or {})
        objects.append({names.setdefault(plain_name(k), k): value for k, value in row.items()})
        if len(objects[-1]) < len(row):
            raise UserError(f"{path}:{line}: two fields differ only in spelling; rename one")
        check_size(path, len(records), len(names))
    header = list(names.values())
    return [header, *([row.get(name) for name in header] for row in objects)]


def json_bytes(values: Iterable[Any], indent: int | None = None) -> bytes:
    lines = (json.dumps(v, ensure_ascii=False, default=str, indent=indent) + "\n" for v in values)
    return "".join(lines).encode(errors="backslashreplace")


def read_parquet(path: Path, data: bytes) -> Table:
    from pyarrow import parquet
    from pyarrow.types import is_dictionary

    file = parquet.ParquetFile(io.BytesIO(data))
    groups = [file.metadata.row_group(n) for n in range(file.num_row_groups)]
    stored = sum(group.total_byte_size for group in groups)
    items = sum(group.column(n).num_values for group in groups for n in range(group.num_columns))
    check_size(path, file.metadata.num_rows, len(file.schema_arrow), max(stored, items))
    size = 0  # a repeated value is stored once, so only reading shows the whole size
    for batch in file.iter_batches(64, use_threads=False):
        whole = (c.dictionary_decode() if is_dictionary(c.type) else c for c in batch.columns)
        check_size(path, 0, 0, size := size + sum(column.nbytes for column in whole))
    arrow = file.read(use_threads=False)
    lines = [f"row {n}" for n in range(1, len(arrow) + 1)]

    def extended(added: Added) -> bytes:
        rows = [added.get(n + 1, [None] * len(added[0])) for n in range(len(arrow))]
        return parquet_bytes(added[0], rows, arrow)

    rows = _rows(path, records := arrow.to_pylist(), lines)
    return Table(
        path, rows, ["", *lines], extended, header=0, records=records, has_chats=_any_chat(records)
    )


def parquet_bytes(names: Sequence[str], rows: Sequence[Sequence[Any]], left: Any = None) -> bytes:
    """A Parquet file of the rows, after the columns of the Arrow table `left`."""
    import pyarrow
    from pyarrow import parquet

    for n, name in enumerate(names):
        try:
            column = pyarrow.array([row[n] for row in rows])
        except (pyarrow.ArrowException, ValueError, OverflowError):
            raise UserError(f"{name!r} mixes types, which Parquet cannot; write .jsonl") from None
        left = pyarrow.table({name: column}) if left is None else left.append_column(name, column)
    parquet.write_table(left, out := io.BytesIO())
    return out.getvalue()
