"""The table that every format is read into, the limits on its size, and a cell's text."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from nestrl.types.errors import UserError

MAX_BYTES = 200_000_000
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1_000
MAX_CELLS = 30_000_000

Added = Mapping[int, Sequence[Any]]
"""New cells by the position of their row. The header gets the new columns' names."""


@dataclass
class Table:
    """A data file. Its reader gives the rows, and `name_columns` finds the data in them."""

    path: Path
    rows: list[list[Any]]
    """Every row as it came, with titles and empty ones."""
    lines: Sequence[int | str]
    """Where each row is in the file."""
    extend: Callable[[Added], bytes] | None = None
    """A function that gives the file again, with cells added."""
    notes: list[str] = field(default_factory=list)
    separator: str = ""
    header: int | None = None
    """The position of the header among the rows."""
    positions: list[int] = field(default_factory=list)
    """The positions of the rows that hold data."""
    cells: dict[str, list[str]] = field(default_factory=dict)
    """The text of those rows, by column."""
    records: list[Any] = field(default_factory=list)
    """The objects from which the rows below the header were made, in JSON and Parquet."""
    has_chats: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.cells)

    @property
    def places(self) -> list[str]:
        name = self.path.name
        return [f"{name}:{self.lines[n]}" for n in self.positions]


def check_size(path: Path, rows: int, columns: int, unpacked: int = 0) -> None:
    for size, limit, what in (
        (rows - 1, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_CELLS, "cells"),
        (unpacked, MAX_BYTES, "bytes once unpacked"),
    ):
        if size > limit:
            raise UserError(f"{path}: over the limit of {limit:,} {what}; save a part of it")


def cell_text(value: object) -> str:
    """A value as it would be typed, so that every format gives the same text."""
    if isinstance(value, str):
        # JSON can hold half an emoji, which no file or tokenizer accepts.
        return value if value.isascii() else re.sub(r"[\ud800-\udfff]", "\ufffd", value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        return f"{value:.15g}"  # what a spreadsheet shows: 3 for 3.0, and 0.3 for 0.1 + 0.2
    if isinstance(value, bool | dict | list):
        return cell_text(json.dumps(value, ensure_ascii=False, default=str))
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime) else str(value)
