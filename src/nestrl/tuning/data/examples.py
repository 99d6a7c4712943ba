"""A table's rows as prompts with their answers, and notes on what is wrong with them."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nestrl.tuning.data import labels
from nestrl.tuning.data.chat_examples import chat_examples, keep_together, require_chats_like
from nestrl.tuning.data.chats import flattening_notes, is_stored_as_text, unread_notes
from nestrl.tuning.data.columns import choose_columns, columns_like
from nestrl.tuning.data.conversations import has_calls
from nestrl.tuning.data.cutting import TokenLimit, fair_share, fitted, is_over
from nestrl.tuning.data.example import FINDINGS, RARE_BELOW, Example, Examples, Findings, notes_on
from nestrl.tuning.data.files import read_table
from nestrl.tuning.data.names import cleaned, folded, listed, plain_name
from nestrl.tuning.data.table import Table
from nestrl.types.errors import UserError

_CHAT_INPUTS: tuple[str, ...] = ("prompt",)


def read_examples(
    path: Path,
    inputs: Sequence[str] = (),
    label: str | None = None,
    *,
    max_characters: int,
    tokens: TokenLimit | None = None,
    like: Examples | None = None,
    keep_order: bool = False,
    whole_chats: bool = False,
) -> Examples:
    """The file's examples. With `like`, it is read with that file's columns and label spellings.

    With `whole_chats`, a chat whose answer is its own last turn stays a chat. Any other is text.
    """
    table = read_table(path)
    guesses = "".join(f"; {note}" for note in table.notes)
    found: Findings = {finding: [] for finding in FINDINGS}
    require_chats_like(table, like)
    if not (like or label):
        _refuse_chats_as_text(table)
    calls = like.has_calls if like else whole_chats and has_calls(table.records)
    if like.are_chats if like else whole_chats and _are_chats(table, inputs, label, calls):
        names, label, rows = _CHAT_INPUTS, "answer", chat_examples(table, max_characters, found)
        table.notes += unread_notes(table.records, calls)
    else:
        if like:
            table.cells = columns_like(table, like.inputs, like.label)
        table.notes += flattening_notes(table.records)
        names, label = (like.inputs, like.label) if like else choose_columns(table, inputs, label)
        most, calls = tokens or TokenLimit(sys.maxsize, len), False
        rows = _rows(table, names, label, max_characters, most, found)
    if not rows:
        raise UserError(
            f"{path}: no row has both an input ({listed(names)}) and a label ({label!r}); "
            f"fill them in, or name other columns with --input and --label{guesses}"
        )
    prompts, answers = [row.prompt for row in rows], [row.answer for row in rows]
    found_tags = not (like or keep_order or calls) and labels.are_tags(label, prompts, answers)
    if has_tags := like.has_tags if like else found_tags:
        ordered = labels.tags_in_order([row.answer for row in (like.rows if like else []) + rows])
        for row in rows:
            row.answer = ordered[row.answer]
    # Copies of a row would make free text look like a few classes.
    answers = [answer for _, answer in {(row.key, row.answer) for row in rows}]
    has_labels = (
        like.labels if like else not (calls or has_tags) and labels.are_classes(label, answers)
    )
    classes = _respell(rows, like.labels if like else None, found) if has_labels else None
    if len(found["unknown_label"]) == len(rows):
        raise UserError(
            f"{path}: none of its labels, such as {rows[0].answer[:40]!r}, is in the training "
            f"file; write them as that file does ({listed(classes or (), 5)})"
        )
    if not like and len(classes or set(answers)) == 1:
        raise UserError(
            f"{path}: {label!r} has only one label, {rows[0].answer[:40]!r}, so there is nothing "
            f"to learn; add rows with other labels, or name another column with --label{guesses}"
        )
    _find_repeats(rows, found)
    keep_together(rows)
    notes = table.notes
    if found_tags:
        notes.append("the answers are sets of tags; if their order counts, give --scorer exact")
    notes += notes_on(found, limit_text(max_characters, tokens))
    counts = {"read": len(table.positions)} | {name: len(rows) for name, rows in found.items()}
    return Examples(names, label, rows, classes, tuple(notes), counts, has_tags, calls)


def limit_text(characters: int, tokens: TokenLimit | None) -> str:
    return f"{characters:,} characters" + (f" or {tokens.most:,} tokens" if tokens else "")


def _refuse_chats_as_text(table: Table) -> None:
    """Beside their tools, such chats would pass for inputs, and the tools for labels."""
    for name, cells in table.cells.items():
        if "tools" in table.cells and cells and is_stored_as_text(name, cells[0]):
            raise UserError(
                f"{table.path}: {name}: its chats are JSON text; save JSON Lines in which this "
                "field is a list, or name a column to learn with --label"
            )


def _are_chats(table: Table, inputs: Sequence[str], label: str | None, calls: bool) -> bool:
    """Whether the rows are chats that end in their answers, with no other column to read."""
    if not table.has_chats or (calls and not inputs and not label):
        return table.has_chats
    names, label = choose_columns(replace(table, notes=[]), inputs, label)
    is_own = not any("answer" in record for record in table.records if record)
    return is_own and label == "answer" and "prompt" in names and {*names} <= {"system", "prompt"}


def _rows(
    table: Table,
    inputs: Sequence[str],
    label: str,
    characters: int,
    tokens: TokenLimit,
    found: Findings,
) -> list[Example]:
    """The rows that have an input and an answer, with the prompts that `prompt_of` gives."""
    answers = {c: cleaned(c) for c in set(table.cells[label]) if not labels.is_missing(c)}
    by_row = zip(*(map(cleaned, table.cells[name]) for name in inputs), strict=True)
    rows = []
    for place, texts, cell in zip(table.places, by_row, table.cells[label], strict=True):
        lines = map("".join, _parts(inputs, texts)) if len(inputs) > 1 else texts
        prompt = whole = "\n".join(lines)
        if len(whole) > characters or is_over(whole, *tokens):
            prompt = fitted(_parts(inputs, texts), characters, *tokens)
            found["cut"] += [place] * (prompt != whole)
        if prompt and cell in answers:
            rows.append(Example(prompt, answers[cell], place, folded(prompt)))
        else:
            found["no_label" if prompt else "no_input"].append(place)
    return rows


def prompt_of(
    cells: Mapping[str, str],
    inputs: Sequence[str],
    max_characters: int,
    tokens: TokenLimit | None = None,
) -> str:
    """A row's prompt: one input as it is, or a `name: text` line for each, cut to the limits."""
    parts = _parts(inputs, [cleaned(cells[name]) for name in inputs])
    if tokens:
        return fitted(parts, max_characters, *tokens)
    # Tunes that stored no limit on tokens learnt from the start of each text.
    most = fair_share(parts, max_characters)
    return "\n".join(heading + text[:most].rstrip() for heading, text in parts)[:max_characters]


def _parts(inputs: Sequence[str], texts: Sequence[str]) -> list[tuple[str, str]]:
    if len(inputs) == 1:
        return [("", texts[0])]
    return [(f"{plain_name(n)}: ", text) for n, text in zip(inputs, texts, strict=True) if text]


def _respell(
    rows: list[Example], known: tuple[str, ...] | None, found: Findings
) -> tuple[str, ...]:
    """Give the rows one spelling for each label, and return the labels."""
    spelling = labels.spellings((row.answer for row in rows), known or ())
    ways, sizes = Counter(spelling.values()), Counter(spelling[row.answer] for row in rows)
    odd = set(sizes) - set(known) if known else {k for k in sizes if sizes[k] < RARE_BELOW}
    for row in rows:
        label = spelling[row.answer]
        if label != row.answer and (ways[label] > 1 or label != labels.label_key(row.answer)):
            found["respelled"].append(f"{row.answer[:40]!r} at {row.place}")
        if label in odd:
            found["unknown_label" if known else "rare"].append(f"{label[:40]!r} at {row.place}")
        row.answer = label
    return known or tuple(sorted(sizes))


def _find_repeats(rows: list[Example], found: Findings) -> None:
    first: dict[str, Example] = {}
    copies = [row for row in rows if first.setdefault(row.key, row) is not row]
    disputed = {row.key for row in copies if row.answer != first[row.key].answer}
    found["duplicates"] = [row.place for row in copies]
    found["conflicts"] = [row.place for row in rows if row.key in disputed]
