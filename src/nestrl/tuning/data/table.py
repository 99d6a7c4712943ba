"""A data file as named columns of text, whatever its format."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nestrl.store.documents import decode_text, read_user_bytes, unfenced
from nestrl.store.files import write_bytes
from nestrl.tuning.data.delimited import delimited_text, read_delimited
from nestrl.tuning.data.grid import MAX_BYTES, Grid, cell_text
from nestrl.tuning.data.layout import find_table
from nestrl.tuning.data.names import plain_name, unnamed
from nestrl.tuning.data.records import is_json, read_records
from nestrl.tuning.data.workbook import read_workbook, workbook_bytes
from nestrl.types.errors import UserError

WRITTEN_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".xlsx")
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file; save it as plain .xlsx or CSV",
    b"\x1f\x8b": "a gzip file; unpack it first",
    b"PAR1\x15": "a Parquet file; save it as CSV or JSON Lines",
    b"%PDF-": "a PDF; export the table as CSV",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
    b"<!doctype html": "a web page; download the raw file",
    b"<!DOCTYPE html": "a web page; download the raw file",
    b"<?xml": "an XML file; save it as .xlsx or CSV",
}


@dataclass(frozen=True, slots=True)
class Row:
    place: str
    cells: Mapping[str, str]


@dataclass(frozen=True)
class Table:
    path: Path
    columns: tuple[str, ...]
    rows: tuple[Row, ...]
    # Whatever was guessed, mended or passed over, for the user to see.
    notes: tuple[str, ...] = ()


def read_table(path: Path) -> Table:
    """CSV, TSV, JSON Lines, JSON or xlsx, told apart by content. It has at least one row."""
    grid = _read_grid(path)
    if not grid.lines:
        raise UserError(f"{path}: the file is empty; give one with a row for each example")
    header, lines = find_table(path, grid)
    if not lines:
        raise UserError(f"{path}: has a header and no rows; add a row for each example")
    used = [
        n for n, name in enumerate(header) if name.strip() or any(c[n].strip() for _, c in lines)
    ]
    columns = _distinct_names([header[n] for n in used], grid.notes)
    named, file = list(zip(columns, used, strict=True)), path.name
    rows = (Row(f"{file}:{place}", {name: cells[n] for name, n in named}) for place, cells in lines)
    return Table(path, columns, tuple(rows), tuple(grid.notes))


def write_table(
    path: Path, columns: Sequence[str], rows: Iterable[Sequence[object] | Mapping[str, object]]
) -> None:
    """Write the format that the suffix names. A row is its cells in order, or by column name."""
    suffix = path.suffix.lower()
    if suffix not in WRITTEN_SUFFIXES:
        raise UserError(f"{path}: end the name with one of {', '.join(WRITTEN_SUFFIXES)}")
    body = [[row.get(c) for c in columns] if isinstance(row, Mapping) else row for row in rows]
    if suffix == ".xlsx":
        data = workbook_bytes(path, [columns, *body])
    elif suffix in (".csv", ".tsv"):
        cells = [[cell_text(value) for value in row] for row in [columns, *body]]
        data = delimited_text(cells, "," if suffix == ".csv" else "\t").encode()
    else:
        objects = [json.dumps(dict(zip(columns, r, strict=True)), ensure_ascii=False) for r in body]
        text = "\n".join(objects) if suffix == ".jsonl" else "[\n" + ",\n".join(objects) + "\n]"
        data = f"{text}\n".encode(errors="replace")
    try:
        write_bytes(path, data)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; write it somewhere else") from None


def _read_grid(path: Path) -> Grid:
    data = read_user_bytes(path, MAX_BYTES)
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(path, data)
    for start, what in _OTHER_FORMATS.items():
        if data[:100].lstrip().startswith(start):
            raise UserError(f"{path}: this is {what}")
    text, guess = decode_text(data, path)
    text = unfenced(text)
    grid = read_records(path, text) if is_json(path, text) else read_delimited(path, text)
    if guess and (first := re.search(r"[^\x00-\x7f]", text)):
        shown = text[max(0, first.start() - 15) : first.end() + 15]
        grid.notes.insert(
            0, f"not UTF-8, so read as {guess}; if {shown!r} looks wrong, save the file as UTF-8"
        )
    return grid


def _distinct_names(header: list[str], notes: list[str]) -> tuple[str, ...]:
    names = []
    seen: Counter[str] = Counter()
    for position, cell in enumerate(header):
        name = first = " ".join(cell.split()) or unnamed(position)
        while seen[plain_name(name)]:
            seen[plain_name(first)] += 1
            name = f"{first} ({seen[plain_name(first)]})"
        if name != first:
            notes.append(f"two columns are named {first!r}; the later one is {name!r} here")
        seen[plain_name(name)] += 1
        names.append(name)
    return tuple(names)
