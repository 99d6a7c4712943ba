"""Solutions that the user wrote: a data file with one more column, `calls`."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nestrl.tasks.scorers import as_tags
from nestrl.tuning.data.cutting import TokenLimit
from nestrl.tuning.data.example import Examples
from nestrl.tuning.data.examples import read_examples
from nestrl.tuning.data.files import read_table
from nestrl.types.errors import UserError
from nestrl.types.records import Problem, ToolSpec
from nestrl.types.strict import encodable

MAX_CALLS = 14
_CURE = "write one call a line, with its values alone, such as lookup(A-17)"
# A quote opens a text only where a value starts, so O'Neil is a bare word.
_PIECE = re.compile(r"""(?<![^,:(\[{])\s*+(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|.""")


def read_written(
    path: Path,
    like: Examples,
    specs: Sequence[ToolSpec],
    max_characters: int,
    tokens: TokenLimit | None = None,
) -> list[Problem]:
    """The rows of the file, each with its calls as its solution."""
    table = read_table(path)
    column = next((name for name in table.columns if name.casefold() == "calls"), None)
    if column is None:
        raise UserError(f"{path}: no column calls; add one, and {_CURE}")
    written = dict(zip(table.places, table.cells[column], strict=True))
    problems = []
    for row in read_examples(path, max_characters=max_characters, tokens=tokens, like=like).rows:
        where, solution = f"{path}: {row.place}", []
        for line in _lines(written[row.place]):
            try:
                solution.append(_call(line, specs))
            except ValueError as cure:
                raise UserError(f"{where}: {line:.60} is no call of your tools; {cure}") from None
        if len(solution) > MAX_CALLS:
            raise UserError(f"{where}: over {MAX_CALLS} calls; use fewer")
        if like.labels and row.answer not in like.labels:
            raise UserError(f"{where}: {row.answer:.60} is not a label; use one that is")
        problems.append(Problem(prompt=row.prompt, answer=row.answer, solution=solution))
    return problems


def _lines(cell: str) -> list[str]:
    """The calls in a cell, which a JSON file may give as a list."""
    if cell.startswith("["):
        with suppress(ValueError, TypeError, RecursionError):
            cell = "\n".join(json.loads(cell))
    return [line.strip() for line in cell.splitlines() if line.strip()]


def _call(line: str, specs: Sequence[ToolSpec]) -> list[str]:
    """The tool's name and arguments. A ValueError says how to write the line instead."""
    found = re.fullmatch(r"(\w+)\((.*)\)", line)
    if found is None:
        raise ValueError(_CURE)
    spec = next((spec for spec in specs if spec.name == found[1]), None)
    if spec is None:
        raise ValueError(f"no tool {found[1]:.40}")
    values = _values(found[2])
    # Values need no quotes, so `id=` would be taken as part of one.
    if any(re.match(rf"\s*{param}\s*=", value) for value in values for param in spec.params):
        raise ValueError(_CURE)
    if len(spec.params) == 1 and values and not found[2].lstrip().startswith(tuple("'\"[")):
        values = [found[2]]
    if len(values) != len(spec.params):
        raise ValueError(f"use {spec.signature}, with a list in brackets and a comma in quotes")
    kinds = (spec.properties.get(param, {}).get("type") for param in spec.params)
    return [spec.name, *map(_argument, map(str.strip, values), kinds)]


def _values(text: str) -> list[str]:
    """The text split at each comma that is outside quotes and brackets."""
    values: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(text):
        depth += (piece in "([{") - (piece in ")]}")
        if depth < 0:  # a second call follows
            raise ValueError(_CURE)
        if piece == "," and not depth:
            values.append([])
        else:
            values[-1].append(piece)
    return list(map("".join, values)) if text.strip() else []


def _argument(text: str, kind: str | None) -> str:
    """A value as a tool takes it: text with no quotes, and a list or an object as JSON."""
    if text.startswith(tuple("'\"" if kind == "string" else "'\"[{(")):
        errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
        with suppress(*errors), warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
            return encodable(
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            )
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(text), list):
            return text
    return json.dumps(as_tags(text), ensure_ascii=False) if kind == "array" else text
