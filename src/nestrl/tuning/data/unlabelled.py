"""Rows that have a prompt and no answer, for a reward function or a judge to score replies to."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nestrl.tuning.data.chat_examples import chat_example, has_question, located, require_chats_like
from nestrl.tuning.data.chats import REPLY_FIELDS, is_chat
from nestrl.tuning.data.columns import choose_prompt, find_column
from nestrl.tuning.data.conversations import read_chat
from nestrl.tuning.data.cutting import TokenLimit
from nestrl.tuning.data.example import FINDINGS, Example, Examples, Findings, notes_on
from nestrl.tuning.data.examples import limit_text, prompt_of
from nestrl.tuning.data.files import read_table
from nestrl.tuning.data.names import folded, listed
from nestrl.tuning.data.table import Table
from nestrl.types.errors import UserError
from nestrl.types.strict import encodable

_NO_LIMIT = TokenLimit(10**9, len)


def read_unlabelled(
    path: Path,
    inputs: Sequence[str] = (),
    *,
    max_characters: int,
    tokens: TokenLimit | None = None,
    like: Examples | None = None,
) -> Examples:
    """The file's prompts. Each row's `answer` is JSON, with the columns that a reward may read."""
    table = read_table(path, None if inputs else "prompt")
    require_chats_like(table, like)
    if any(record and record.get("tools") for record in table.records):
        table.notes.append("did not use the chats' tools, since a reward is for replies in words")
    names = like.inputs if like else ("prompt",) if table.has_chats else None
    names = names or choose_prompt(table, inputs)
    cells = {name: table.cells[find_column(table, name)] for name in names}
    found: Findings = {finding: [] for finding in FINDINGS}
    rows = []
    for at, (place, others) in enumerate(zip(table.places, _columns(table), strict=True)):
        own = {name: cells[name][at] for name in names}
        prompt = prompt_of(own, names, max_characters, tokens or _NO_LIMIT)
        columns = encodable(json.dumps(others, ensure_ascii=False, default=str))
        row = Example(prompt, columns, place, folded(prompt))
        if table.has_chats:
            with located(table, place):
                chat = read_chat(table.records[table.positions[at] - 1] | {"tools": []})
            while chat.messages and chat.messages[-1]["role"] == "assistant":
                chat.messages.pop()
            prompt = prompt if has_question(chat) else ""
            row = chat_example(chat, columns, place, max_characters) if prompt else row
        elif prompt != prompt_of(own, names, _NO_LIMIT.most, _NO_LIMIT):
            found["cut"].append(place)
        if prompt:
            rows.append(row)
        else:
            found["no_input"].append(place)
    if not rows:
        raise UserError(f"{path}: no row has a prompt in {listed(names)}; name others with --input")
    notes = (*table.notes, *notes_on(found, limit_text(max_characters, tokens)))
    counts = {"read": len(table.positions)} | {name: len(some) for name, some in found.items()}
    return Examples(names, "reply", rows, None, notes, counts)


def _columns(table: Table) -> list[dict[str, Any]]:
    """Each row's values by column, with their types. In a text file, numbers are told by form."""
    if table.records:
        records = [table.records[position - 1] for position in table.positions]
        fields = (field for record in records for field in record.items())
        names = {k: None for k, v in fields if k in REPLY_FIELDS or not is_chat(k, v)}
        return [{name: record.get(name) for name in names} for record in records]
    typed = {name: _typed(cells) for name, cells in table.cells.items()}
    return [dict(zip(typed, row, strict=True)) for row in zip(*typed.values(), strict=True)]


def _typed(cells: list[str]) -> list[Any]:
    with suppress(ValueError, RecursionError):
        values = [json.loads(cell) if cell.strip() else None for cell in cells]
        if all(type(value) in (int, float, type(None)) for value in values):
            return values
    return cells
